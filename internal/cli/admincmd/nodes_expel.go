package admincmd

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/rollout"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func nodesExpel() *cobra.Command {
	cmd := &cobra.Command{
		Use: "expel NODE", Short: "Put a node whose keys are lost out of the cluster", Args: cobra.ExactArgs(1),
		Long: "Put a node whose keys are lost out of the cluster, and say what is left to do.\n\n" +
			"NODE is a node's name. With your credentials, it has Kubernetes refuse that node's writes, has the servers\n" +
			"deny it, and deletes its Node and its Pods. It shows its plan and asks first, and can be interrupted and\n" +
			"run again. It exits 1 unless it has seen that the node is out. `nodes allow NODE` lifts the ban.",
	}
	r := &rollout.Rollout{MaxUnavailable: 1}
	addTaskFlags(cmd, r)
	var order rollout.Expulsion
	cmd.Flags().StringVar(&order.Reason, "reason", "", "why, for the audit log")
	cmd.Flags().BoolVar(&order.Force, "force", false, "expel a control-plane Node, though that is not enough")
	cmd.Flags().BoolVar(&order.RestartVerifiers, "restart-verifiers", false, "then restart each kube-apiserver, which ends the watches that the node has open")
	order.Logs = func(server pb.AdminServiceClient) (history.Logs, error) { return findLogs(cmd, server, "") }
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		config, err := loadConfig(cmd)
		if err == nil && config.Socket != "" {
			return term.Usagef("give no socket, since its server may be of another cluster than the kubeconfig's")
		}
		return err
	}
	return planning(cmd, r, term.AddOutput(cmd), func(ctx context.Context, args []string) (_ *rollout.Plan, err error) {
		order.Node = args[0]
		order.Impersonating, err = r.AsNode(order.Node)
		if err != nil {
			return nil, err
		}
		return r.PlanExpulsion(ctx, order)
	})
}

// banTimeout keeps an API server that is down from holding up a command that needs only the socket.
const banTimeout = 5 * time.Second

// readBans returns the bans in the cluster of the server that a command has reached.
func readBans(cmd *cobra.Command) (kubernetes.Interface, ban.Bans, error) {
	config, err := loadConfig(cmd)
	if err != nil {
		return nil, nil, err
	}
	restConfig, err := config.besideServer(cmd)
	if err != nil {
		return nil, nil, err
	}
	client, err := kubernetes.NewForConfig(restConfig)
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), banTimeout)
	defer cancel()
	bans, err := ban.List(ctx, client)
	return client, bans, err
}

// allowExpelled lifts the denial before the ban, so that a run which is cut short leaves the ban for the next to find.
func allowExpelled(ctx context.Context, client kubernetes.Interface, admin pb.AdminServiceClient, node string, options *pb.ChangeOptions) (*planReport, error) {
	// With no duration, the key proof is not waived even if the denial has gone already.
	response, err := admin.AllowNodes(ctx, &pb.AllowNodesRequest{Options: options, Nodes: []string{node}, LiftsBans: true})
	if err != nil {
		return nil, err
	}
	report := reportOf(response.GetPlan())
	report.Summary = "lift the ban on " + node + ", and " + report.Summary
	report.Notes = append(report.Notes, "Whoever has one of its client certificates that has not expired can then act as that node again.")
	if !report.Applied {
		return report, nil
	}
	if err := ban.Lift(ctx, client, node); err != nil {
		return nil, fmt.Errorf("the servers allow %s, but Kubernetes still has its ban, so run `kubelet-ca nodes allow %[1]s --for 0`: %w", node, err)
	}
	return report, nil
}
