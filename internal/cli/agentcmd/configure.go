package agentcmd

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/host/hostfs"
	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
)

func configure() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "configure",
		Short: "Turn the kubelet's store mode on, in the way that lasts on this image",
		Long: "Turn the kubelet's store mode on, in the way that lasts on this image.\n\n" +
			"It changes no other setting, and does not restart the kubelet.",
		Args: cobra.NoArgs,
	}
	dryRun := cmd.Flags().Bool("dry-run", false, "print the change, and make none")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		config, err := loadConfig(cmd)
		if err != nil {
			return err
		}
		root := hostfs.Root(config.Root)
		setup, err := kubelet.Read(kubelet.Source{Root: root, ConfigFile: config.KubeletConfig})
		if err != nil && !errors.Is(err, kubelet.ErrNotConfigured) {
			return err
		}
		changes, err := kubelet.PlanStoreMode(root, setup, config.ManageKops)
		if errors.Is(err, kubelet.ErrManagedByKops) {
			return fmt.Errorf("%w; --manage-kops overrides that", err)
		}
		if err == nil && !*dryRun {
			err = kubelet.Apply(root, changes)
		}
		if err != nil {
			return err
		}
		return printChanges(term.NewPage(cmd.OutOrStdout()), changes, *dryRun)
	}
	return cmd
}

func printChanges(page *term.Page, changes []kubelet.Change, dryRun bool) error {
	verb := "Changed"
	if dryRun {
		verb = "Would change"
	}
	for _, change := range changes {
		page.Linef("%s %s:", verb, change.Path)
		for line := range strings.Lines(change.Diff()) {
			page.Linef("  %s", strings.TrimSuffix(line, "\n"))
		}
		page.Linef("%s", change.Lasts)
	}
	if len(changes) == 0 {
		page.Linef("Store mode is already on.")
	} else if !dryRun {
		page.Linef("It takes effect when the kubelet next starts.")
	}
	return page.Flush()
}
