package admincmd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// nodesOrAll gives a command NODE... or --all. excused, if set, is a flag that needs neither.
func nodesOrAll(cmd *cobra.Command, excused *bool) *bool {
	all := cmd.Flags().Bool("all", false, "every node")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if *all == (len(args) > 0) && (excused == nil || !*excused) {
			return errors.New("name some nodes, or give --all")
		}
		return nil
	}
	return all
}

func nodesAllow() *cobra.Command {
	cmd := &cobra.Command{
		Use: "allow NODE...|--all", Short: "Lift a denial or a ban, or let a node that has lost its keys have one certificate",
		Long: "Lift a denial or a ban, or let a node that has lost its keys have one certificate.\n\n" +
			"NODE is a node's name or an instance ID. If it is denied or expelled, this only lifts that. If not, it waives\n" +
			"the key proof for one certificate. --all lifts no denial. --for 0 waives nothing, and ends a waiver.\n\n" +
			"With --rejoin it does neither of those. It lets each instance run `kubelet-ca-agent join` once more,\n" +
			"within the time of --for. --for 0 takes that back.",
	}
	all := nodesOrAll(cmd, nil)
	duration := cmd.Flags().Duration("for", time.Hour, "how long the key proof is waived, or the instance has to rejoin")
	rejoin := cmd.Flags().Bool("rejoin", false, "let an instance that has joined, or is past join.maxAge, join once more")
	cmd.MarkFlagsMutuallyExclusive("rejoin", "all")
	return changing(cmd, false, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		if *rejoin {
			response, err := admin.AllowRejoin(ctx, &pb.AllowRejoinRequest{Options: options, Nodes: args, Duration: durationpb.New(*duration)})
			return reportOf(response.GetPlan()), err
		}
		client, bans, unread := readBans(cmd) // without them, the server refuses a node that it knows to be expelled
		for _, node := range args {
			if bans.Of(node) == nil {
				continue
			}
			if len(args) > 1 {
				return nil, fmt.Errorf("%s is expelled, so allow it by itself", node)
			}
			return allowExpelled(ctx, client, admin, node, options)
		}
		request := &pb.AllowNodesRequest{Options: options, Nodes: args, All: *all, Duration: durationpb.New(*duration), LiftsBans: unread == nil}
		response, err := admin.AllowNodes(ctx, request)
		report := reportOf(response.GetPlan())
		if client != nil && unread != nil && !*all {
			report.Notes = append(report.Notes, "No ban was lifted: "+unread.Error())
		}
		return report, err
	})
}

func nodesDeny() *cobra.Command {
	cmd := &cobra.Command{
		Use: "deny NODE...", Short: "Refuse certificates to nodes, at both doors", Args: cobra.MinimumNArgs(1),
		Long: "Refuse certificates to nodes, at both doors.\n\n" +
			"NODE is a node's name, an instance ID or the name of a Cluster API Machine. Prefer the last two,\n" +
			"since a denied name also stops the next machine that gets it.\n" +
			"Undo this with `nodes allow NODE`.",
	}
	return changing(cmd, false, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		response, err := admin.DenyNodes(ctx, &pb.DenyNodesRequest{Options: options, Nodes: args})
		return reportOf(response.GetPlan()), err
	})
}

func nodesRelease() *cobra.Command {
	cmd := &cobra.Command{
		Use: "release NODE|ADDRESS...", Short: "End a node's hold on its addresses in a range", Args: cobra.MinimumNArgs(1),
		Long: "End a node's hold on its addresses in a range.\n\n" +
			"A hold ends by itself when its Node is deleted or stops listing the address. While the Node\n" +
			"still lists it, no other node gets it, so run `nodes deny` as well on a node that lies.\n\n" +
			"Given a node, it also forgets that node's past: the addresses that it has had certificates for, those\n" +
			"that it may not inherit, and the Cluster API Machine that it was.",
	}
	return changing(cmd, false, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		response, err := admin.ReleaseNodes(ctx, &pb.ReleaseNodesRequest{Options: options, Nodes: args})
		return reportOf(response.GetPlan()), err
	})
}

func nodesReissue() *cobra.Command {
	cmd := &cobra.Command{
		Use: "reissue NODE...|--all", Short: "Have agents replace their certificates ahead of time",
		Long: "Have agents replace their certificates ahead of time.\n\n" +
			"Nodes take turns, spread over the window. There is one order at a time, and it halts if\n" +
			"kubelets do not come back. `ca status` shows how it is going.",
	}
	request, flags := &pb.ReissueNodesRequest{}, cmd.Flags()
	flags.BoolVar(&request.Cancel, "cancel", false, "withdraw the current order")
	flags.BoolVar(&request.RestartKubelets, "restart-kubelets", false, "let agents restart kubelets that would not serve the new certificate otherwise")
	flags.Uint32Var(&request.MaxFailures, "max-failures", 1, "halt once this many kubelets have not come back")
	all := nodesOrAll(cmd, &request.Cancel)
	within := flags.Duration("within", 30*time.Minute, "the window")
	return changing(cmd, false, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		request.Options = options
		request.Nodes = args
		request.All = *all
		request.Within = durationpb.New(*within)
		response, err := admin.ReissueNodes(ctx, request)
		report := reportOf(response.GetPlan())
		if !request.GetCancel() {
			report.Reissue = &reissueCounts{Agents: response.GetAgents(), Restarts: response.GetRestarts(), NodesWithoutAgent: listOf(response.GetNodesWithoutAgent())}
		}
		return report, err
	})
}
