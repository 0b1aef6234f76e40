package adminconn_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// `ca rotate` runs for weeks, and with no cross certificate the bundle that it began with stops working.
func TestARemoteAdminFollowsThePublishedBundle(t *testing.T) {
	bed, stranger := testbed.New(t).Start(), testpki.CA("stranger")
	var published atomic.Pointer[testpki.Pair]
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(corev1.ConfigMap{Data: map[string]string{"ca.crt": string(published.Load().CertPEM())}})
	}))
	defer api.Close()
	published.Store(&stranger)
	conn := testpki.Must(adminconn.Remote(t.Context(), &rest.Config{Host: api.URL}, "kube-system", bed.Server.Address))
	defer func() { _ = conn.Close() }()
	call := func() error {
		_, err := pb.NewNodeServiceClient(conn).GetTrustBundle(t.Context(), &pb.GetTrustBundleRequest{})
		return err
	}
	expect.Error(t, call(), "unknown authority")
	published.Store(&bed.CA)
	expect.Eventually(t, call)
}
