package doctor

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

type expeller struct{ pb.AdminServiceClient }

func (expeller) GetStatus(context.Context, *pb.GetStatusRequest, ...grpc.CallOption) (*pb.GetStatusResponse, error) {
	return &pb.GetStatusResponse{Denied: []*pb.NodeOrder{{Node: "restored", By: policy.Expulsion("restored", "root").By}, {Node: "denied", By: "root"}}}, nil
}

func TestABanThatLeavesAWayBackIsReported(t *testing.T) {
	client := fake.NewSimpleClientset(kubesim.Worker("registered"), kubesim.Mirror("has-pod", "shell"))
	for _, node := range []string{"has-pod", "out", "registered", "unbound"} {
		expect.OK(t, ban.Put(t.Context(), client, &ban.Ban{Node: node}))
	}
	expect.OK(t, client.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(t.Context(), ban.ObjectName("unbound"), metav1.DeleteOptions{}))
	c := &check{Result: pass}
	cluster := &Cluster{Client: client, Server: func(context.Context) (pb.AdminServiceClient, error) { return expeller{}, nil }}
	e := &exam{Cluster: cluster, known: func() (map[string]*pb.KnownNode, error) { return map[string]*pb.KnownNode{}, nil }}
	expect.OK(t, e.checkBans(t.Context(), c))
	expect.Equal(t, c.Summary, "expelled: has-pod, out, registered, restored, unbound")
	var problems []string
	for _, found := range c.Findings {
		problems = append(problems, found.Problem)
	}
	expect.Equal(t, problems, []string{
		"has-pod is not fully expelled: the Pod kube-system/shell-has-pod is bound to has-pod",
		"registered is not fully expelled: the Node registered exists",
		"restored is not fully expelled: its admission policy is missing, or not bound",
		"unbound is not fully expelled: its admission policy is missing, or not bound",
	})
}
