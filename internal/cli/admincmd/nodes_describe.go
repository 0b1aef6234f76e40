package admincmd

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/describe"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func nodesDescribe() *cobra.Command {
	cmd := &cobra.Command{
		Use: "describe NODE", Short: "Show all that is known of one node, and what to do next",
		Long: "Show all that is known of one node, and what to do next.\n\n" +
			"NODE is a node's name, a machine's ID or an IP address. The node need not have registered,\n" +
			"and through the socket this works with no Kubernetes API. It exits 1 if the audit logs may lack recent records.",
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error { return checkSubject(args[0]) }),
	}
	output := term.AddOutput(cmd)
	cmd.RunE = withAdmin(func(cmd *cobra.Command, args []string, admin pb.AdminServiceClient) error {
		logs, err := findLogs(cmd, admin, "")
		if err != nil {
			return err
		}
		_, bans, _ := readBans(cmd) // without them, the denial still shows an expulsion
		report, err := describe.Describe(cmd.Context(), admin, logs, bans, args[0], time.Now())
		if err != nil {
			return err
		}
		return output.WriteVerdict(cmd.OutOrStdout(), report, logs.Complete())
	})
	return cmd
}
