package server_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc/introduce"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestAKeylessServerKnowsAnAdminOnlyByAKeyThatTheyIntroduced(t *testing.T) {
	t.Parallel()
	c := newKeyless(t)
	// Every token is good, and RBAC allows all, so that only the server's own checks refuse.
	c.api.PrependReactor("create", "tokenreviews", func(k8stesting.Action) (bool, runtime.Object, error) {
		return true, &authenticationv1.TokenReview{Status: authenticationv1.TokenReviewStatus{Authenticated: true}}, nil
	})
	c.api.PrependReactor("create", "subjectaccessreviews", func(k8stesting.Action) (bool, runtime.Object, error) {
		return true, &authorizationv1.SubjectAccessReview{Status: authorizationv1.SubjectAccessReviewStatus{Allowed: true}}, nil
	})
	var edit func(*signingRequest)
	c.api.PrependReactor("create", "certificatesigningrequests", func(action k8stesting.Action) (bool, runtime.Object, error) {
		request := action.(k8stesting.CreateAction).GetObject().(*signingRequest).DeepCopy()
		request.Name = request.GenerateName + strings.ToLower(rand.Text())
		request.CreationTimestamp = metav1.Now()
		request.Spec.Username = "alice"
		edit(request)
		return true, request, c.api.Tracker().Add(request)
	})
	introduced := func(change func(*signingRequest)) tls.Certificate {
		edit = change
		return *testpki.Must(introduce.File(t.Context(), c.api))
	}
	c.lead()
	var identities []*x509.Certificate
	expect.Eventually(t, func() error {
		object, err := c.api.CoreV1().ConfigMaps("kube-system").Get(t.Context(), serverconfig.BundleName, metav1.GetOptions{})
		if err != nil {
			return err
		}
		identities = bundle.Identities(object)
		return expect.True(len(identities) == 1, "its identity")
	})
	call := func(certs ...tls.Certificate) error {
		config := &tls.Config{RootCAs: pkiutil.NewPool(identities...), ServerName: policy.ServerName, MinVersion: tls.VersionTLS13, Certificates: certs}
		conn := testpki.Must(grpc.NewClient(c.Server.Address, grpc.WithTransportCredentials(credentials.NewTLS(config))))
		defer func() { _ = conn.Close() }()
		ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer admin")
		_, err := pb.NewAdminServiceClient(conn).DenyNodes(ctx, &pb.DenyNodesRequest{Nodes: []string{"rack1"}})
		return err
	}

	alices := introduced(func(*signingRequest) {})
	wantOutcome(t, "an introduced key", call(alices), "")
	expect.OK(t, expect.Contains(c.Audit(), `"caller":"alice"`))
	wantOutcome(t, "a token", call(), refusal.Unauthenticated)
	borrowed := testpki.Must(introduce.Self(alices.Leaf.Subject.CommonName, nil, time.Now(), time.Hour))
	wantOutcome(t, "another key under that request's name", call(*borrowed), refusal.Unauthenticated)
	for what, change := range map[string]func(*signingRequest){
		"an old request":           func(r *signingRequest) { r.CreationTimestamp.Time = time.Now().Add(-introduce.Lifetime - time.Minute) },
		"another signer's request": func(r *signingRequest) { r.Spec.SignerName = "example.com/other" },
		"an anonymous request":     func(r *signingRequest) { r.Spec.Username = "system:anonymous" },
	} {
		wantOutcome(t, what, call(introduced(change)), refusal.Unauthenticated)
	}
	wantOutcome(t, "a node's request", call(introduced(func(r *signingRequest) { r.Spec.Groups = []string{policy.NodeGroup} })), refusal.NotAdmin)
}
