package admincmd

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// surveyFlags are shared by the commands that probe every kubelet.
type surveyFlags struct {
	caFile, addressTypes string
	survey               fleet.Survey
}

func addSurveyFlags(cmd *cobra.Command) *surveyFlags {
	f, flags := &surveyFlags{}, cmd.Flags()
	flags.StringVar(&f.caFile, "ca-file", "", "verify kubelets against the CAs in this `file`")
	flags.StringVar(&f.addressTypes, "address-types", "", "the Node addresses to prefer, such as InternalIP,Hostname (default: metrics-server's)")
	flags.DurationVar(&f.survey.Timeout, "timeout", 3*time.Second, "how long to wait for each kubelet")
	flags.IntVar(&f.survey.Concurrency, "concurrency", 128, "how many kubelets to probe at once")
	return f
}

// cluster returns what the flags say to look at, and progress to end when that is done.
func (f *surveyFlags) cluster(cmd *cobra.Command) (*doctor.Cluster, *term.Progress, error) {
	config, err := loadConfig(cmd)
	if err != nil {
		return nil, nil, err
	}
	if f.survey.Timeout <= 0 || f.survey.Concurrency <= 0 {
		return nil, nil, term.Usagef("--timeout and --concurrency must be positive")
	}
	if f.addressTypes != "" {
		if f.survey.Preference, err = fleet.ParsePreference(f.addressTypes); err != nil {
			return nil, nil, term.Usage(err)
		}
	}
	var roots []*x509.Certificate
	if f.caFile != "" {
		if roots, err = pkiutil.ReadCertificates(f.caFile); err != nil {
			return nil, nil, err
		}
	}
	cluster, err := config.cluster()
	if err != nil {
		return nil, nil, err
	}
	progress := term.NewProgress(cmd.ErrOrStderr())
	f.survey.Progress = func(done, total int) { progress.Bar(done, total, "kubelets probed") }
	cluster.Roots, cluster.Survey = roots, f.survey
	return cluster, progress, nil
}

func addSelector(cmd *cobra.Command, selector *string) {
	cmd.Flags().StringVarP(selector, "selector", "l", "", "only the Nodes with these `labels`, as for kubectl")
}

type nodesReport struct {
	Nodes []doctor.NodeReport `json:"nodes"`
	// Summary counts all nodes, whatever the filter.
	Summary         map[string]int `json:"summary"`
	VerifiedAgainst string         `json:"verifiedAgainst"`
	// Expelled has the names that are banned, whatever the filter. It is absent if the bans cannot be read.
	Expelled []string `json:"expelled,omitempty"`

	wide bool
}

func nodesList() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Short: "Show what each kubelet serves right now", Args: cobra.NoArgs,
		Long: "Show what each kubelet serves right now.\n\n" +
			"It needs a kubeconfig, and either a server or a route to the kubelets. It verifies against the\n" +
			"published bundle, or else the cluster CA, and exits 1 unless every kubelet is ok. If it can\n" +
			"reach a server, it also shows each node's source of machines.",
	}
	flags, output := addSurveyFlags(cmd), term.AddOutput(cmd, term.Wide)
	selector := new(string)
	addSelector(cmd, selector)
	problems := cmd.Flags().Bool("problems", false, "list only the nodes that are not ok")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cluster, progress, err := flags.cluster(cmd)
		if err != nil {
			return err
		}
		nodes, against, err := cluster.ListNodes(cmd.Context(), *selector, output.Format == term.JSON || output.Format == term.YAML)
		progress.Done()
		if err != nil {
			return err
		}
		if len(nodes) == 0 && *selector != "" {
			return fmt.Errorf("no Node matches %s", *selector)
		}
		report := &nodesReport{Nodes: nodes, Summary: map[string]int{}, VerifiedAgainst: against, wide: output.Format == term.Wide}
		bans, _ := ban.List(cmd.Context(), cluster.Client) // someone who may list only Nodes still gets those
		report.Expelled = bans.Nodes()
		for _, node := range nodes {
			report.Summary[string(node.Verdict)]++
		}
		good := report.Summary[string(probe.OK)] == len(nodes)
		if *problems {
			report.Nodes = slices.DeleteFunc(nodes, func(n doctor.NodeReport) bool { return n.Verdict == probe.OK })
		}
		return output.WriteVerdict(cmd.OutOrStdout(), report, good)
	}
	return cmd
}

func (r *nodesReport) Print(page *term.Page) {
	hasSources := slices.ContainsFunc(r.Nodes, func(n doctor.NodeReport) bool { return n.Source != "" })
	row := func(source, version, held, detail string, cells ...string) {
		if hasSources || r.wide {
			cells = append(cells, source)
		}
		if r.wide {
			cells = append(cells, version, held)
		}
		page.Row(append(cells, detail)...)
	}
	if len(r.Nodes) > 0 {
		row("SOURCE", "VERSION", "HOLDS", "DETAIL", "NODE", "ADDRESS", "VERDICT", "ISSUER", "EXPIRES")
	}
	for _, n := range r.Nodes {
		expires := "-"
		if !n.NotAfter.IsZero() {
			expires = text.When(n.NotAfter, time.Now())
		}
		row(cmp.Or(string(n.Source), "-"), cmp.Or(n.KubeletVersion, "-"), cmp.Or(strings.Join(n.HeldAddresses, ","), "-"), n.Detail,
			n.Name, cmp.Or(n.Address, "-"), string(n.Verdict), cmp.Or(n.Issuer, "-"), expires)
	}
	if len(r.Expelled) > 0 {
		page.Linef("Expelled: %s.", strings.Join(r.Expelled, ", "))
	}
	total, parts := 0, []string{}
	for _, verdict := range probe.Verdicts() {
		if count := r.Summary[string(verdict)]; count > 0 {
			total, parts = total+count, append(parts, fmt.Sprintf("%d %s", count, verdict))
		}
	}
	page.Verdictf(r.Summary[string(probe.OK)] == total, "%s: %s. Checked against %s.", text.Count(total, "node"), cmp.Or(strings.Join(parts, ", "), "none"), r.VerifiedAgainst)
}
