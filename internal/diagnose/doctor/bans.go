package doctor

import (
	"context"
	"errors"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// checkBans names the expelled nodes, and warns of one that has a way back.
func (e *exam) checkBans(ctx context.Context, c *check) error {
	bans, err := ban.List(ctx, e.Client)
	if err != nil {
		return err
	}
	expelled := slices.Concat(bans.Nodes(), e.expelledByServers(ctx))
	expelled = slices.Compact(slices.Sorted(slices.Values(expelled)))
	if len(expelled) == 0 {
		c.skip("no node is expelled")
		return nil
	}
	c.summarize("expelled: %s", text.List(expelled, 10))
	for _, node := range expelled {
		bound, err := ban.Bound(ctx, e.Client, node)
		if err != nil {
			return err
		}
		problem := errors.New("its admission policy is missing, or not bound")
		if bound && bans.Of(node) != nil {
			problem = ban.CheckGone(ctx, e.Client, node)
		}
		// A viewer may not list every Pod, and has seen all else by now.
		if problem != nil && !apierrors.IsForbidden(problem) {
			c.add(warn, "run `kubelet-ca nodes expel "+node+"` again", "%s is not fully expelled: %v", node, problem)
		}
	}
	return nil
}

// expelledByServers finds a node whose ban was lost, as in a restore of etcd.
func (e *exam) expelledByServers(ctx context.Context) (nodes []string) {
	if _, err := e.known(); err != nil {
		return nil // checkSources reports that
	}
	status, _ := ask(ctx, e.Cluster, func(ctx context.Context, server pb.AdminServiceClient) (*pb.GetStatusResponse, error) {
		return server.GetStatus(ctx, &pb.GetStatusRequest{})
	})
	for _, order := range status.GetDenied() {
		if (policy.Order{By: order.GetBy()}).IsExpulsion() {
			nodes = append(nodes, order.GetNode())
		}
	}
	return nodes
}
