package admincmd

import (
	"cmp"
	"crypto/x509"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/inspect"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

func inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "inspect FILE|HOST:PORT", Short: "Show a certificate's chain, and whether it verifies", Args: cobra.ExactArgs(1),
		Long: "Show a certificate's chain, and whether it verifies.\n\n" +
			"Without --ca-file it verifies against this host's bundle or cluster CA, if it has one.\n" +
			"It exits 1 if the certificate has expired or does not verify.",
	}
	caFile := cmd.Flags().String("ca-file", "", "verify against the CAs in this `file`")
	name := cmd.Flags().String("name", "", "the name or IP that it must cover (default: the HOST that is dialled)")
	timeout := cmd.Flags().Duration("timeout", 5*time.Second, "how long to wait for an address")
	output := term.AddOutput(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var roots []*x509.Certificate
		var err error
		against := *caFile
		if against == "" {
			roots, against = inspect.HostRoots()
		} else if roots, err = pkiutil.ReadCertificates(against); err != nil {
			return err
		}
		chain, host, err := inspect.Fetch(cmd.Context(), args[0], *timeout)
		if err != nil {
			return err
		}
		report := inspect.Describe(chain, roots, against, cmp.Or(*name, host), time.Now())
		return output.WriteVerdict(cmd.OutOrStdout(), report, report.Good())
	}
	return cmd
}
