package admincmd

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

type allower struct {
	pb.AdminServiceClient
	asked *pb.AllowNodesRequest
}

func (a *allower) AllowNodes(_ context.Context, request *pb.AllowNodesRequest, _ ...grpc.CallOption) (*pb.AllowNodesResponse, error) {
	a.asked = request
	return &pb.AllowNodesResponse{Plan: &pb.Plan{Applied: !request.GetOptions().GetDryRun()}}, nil
}

func TestLiftingABanWaivesNothing(t *testing.T) {
	client := fake.NewSimpleClientset()
	server := &allower{}
	expect.OK(t, ban.Put(t.Context(), client, &ban.Ban{Node: "rack1"}))
	for _, dryRun := range []bool{true, false} {
		testpki.Must(allowExpelled(t.Context(), client, server, "rack1", &pb.ChangeOptions{DryRun: dryRun}))
		expect.Equal(t, server.asked.GetDuration().AsDuration(), 0)
		expect.Equal(t, testpki.Must(ban.Bound(t.Context(), client, "rack1")), dryRun)
		expect.Equal(t, testpki.Must(ban.Get(t.Context(), client, "rack1")) != nil, dryRun)
	}
}

func TestAnExpulsionTakesNoSocket(t *testing.T) {
	root := New()
	root.SilenceUsage = true
	root.SetArgs([]string{"--socket", t.TempDir() + "/admin.sock", "--kubeconfig", t.TempDir() + "/absent", "nodes", "expel", "rack1", "--dry-run"})
	expect.Error(t, root.Execute(), "give no socket")
}
