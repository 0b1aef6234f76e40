// Package democmd is the command line of kubelet-ca-demo.
package democmd

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/sim/demo"
)

// New returns the command.
func New() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "kubelet-ca-demo",
		Short: "Run the server and agents against a simulated AWS, on loopback",
		Long: "Run the server and agents against a simulated AWS, on loopback.\n\n" +
			"With --instances, each instance counts as holding the allowed role and the cluster's tag,\n" +
			"and the exit code is 1 if any is refused. No address from that file is dialled.",
		Args: cobra.NoArgs,
	}
	settings.AddFlags(cmd.Flags(), demo.Default())
	output := term.AddOutput(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		config, err := settings.Load(cmd.Flags(), demo.Default(), "")
		if err != nil {
			return term.Usage(err)
		}
		d, err := demo.Start(cmd.Context(), config, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, d.Close()) }()
		report, good, err := d.Play(cmd.Context())
		if err != nil {
			return err
		}
		err = output.WriteVerdict(cmd.OutOrStdout(), report, good)
		if config.Keep {
			<-cmd.Context().Done()
		}
		return err
	}
	return cmd
}
