package admin

import (
	"net"
	"testing"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
)

func TestWhoIsAnAdmin(t *testing.T) {
	client := fake.NewSimpleClientset()
	// Each token is its user's name, and RBAC lets everyone do anything, except that "reader" may only read.
	client.PrependReactor("create", "tokenreviews", func(action k8stesting.Action) (bool, runtime.Object, error) {
		review := action.(k8stesting.CreateAction).GetObject().(*authenticationv1.TokenReview)
		review.Status = authenticationv1.TokenReviewStatus{Authenticated: review.Spec.Token != "forged", User: authenticationv1.UserInfo{Username: review.Spec.Token}}
		return true, review, nil
	})
	client.PrependReactor("create", "subjectaccessreviews", func(action k8stesting.Action) (bool, runtime.Object, error) {
		review := action.(k8stesting.CreateAction).GetObject().(*authorizationv1.SubjectAccessReview)
		review.Status.Allowed = review.Spec.User != "reader" || review.Spec.ResourceAttributes.Verb == "get"
		return true, review, nil
	})
	s := &Service{Config: &serverconfig.Config{}, API: &cluster.API{Client: client}}
	const status, backup = pb.AdminService_GetStatus_FullMethodName, pb.AdminService_BackupKeyset_FullMethodName
	for _, tc := range []struct {
		token, method string
		want          refusal.Reason
	}{
		{"admin", backup, ""},
		{"reader", status, ""},
		{"reader", backup, refusal.NotAdmin},
		{"system:node:a", status, refusal.NotAdmin},
		{"system:anonymous", status, refusal.Unauthenticated},
		{"forged", status, refusal.Unauthenticated},
	} {
		ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: &net.TCPAddr{IP: net.IP{10, 0, 0, 1}}})
		ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("authorization", "Bearer "+tc.token))
		if err := s.authorize(ctx, verbFor(tc.method), audit.Begin(audit.Admin)); refusal.ReasonOf(err) != tc.want || (err == nil) != (tc.want == "") {
			t.Errorf("%s calls %s: got the error %v, want the reason %q", tc.token, tc.method, err, tc.want)
		}
	}
}
