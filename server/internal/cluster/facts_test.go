package cluster

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// A view that is before the cluster lets requests through with no key proof.
func TestOnlyAnAPIThatIsDownForAllSettlesAViewThatKnowsNothing(t *testing.T) {
	unverified := func(cause error) error { return &tls.CertificateVerificationError{Err: cause} }
	for what, tc := range map[string]struct {
		err     error
		settles bool
	}{
		"refuses connections":           {errors.New("connection refused"), true},
		"has an expired certificate":    {unverified(x509.CertificateInvalidError{Reason: x509.Expired}), true},
		"has an invalid certificate":    {unverified(x509.CertificateInvalidError{Reason: x509.IncompatibleUsage}), false},
		"has an unknown CA":             {unverified(x509.UnknownAuthorityError{}), false},
		"forbids":                       {apierrors.NewForbidden(corev1.Resource("nodes"), "", errors.New("no RBAC")), false},
		"rejects the credentials":       {apierrors.NewUnauthorized("expired"), false},
		"sheds load":                    {apierrors.NewTooManyRequests("busy", 1), false},
		"has not listed its Nodes, yet": {nil, false},
	} {
		api := fakeAPI(nil)
		if tc.err != nil {
			failing(api, "nodes", tc.err)
		}
		v := newView(api, cacheFile(t))
		expect.Error(t, v.Settled(), "not been listed")
		_ = v.makeContact(t.Context())
		if err := v.Settled(); (err == nil) != tc.settles || v.BeforeTheCluster() != tc.settles {
			t.Errorf("with an API that %s, Settled() = %v; want it to settle: %t", what, err, tc.settles)
		}
	}
}

func TestAViewDoesNotSettleWithoutTheClientCAAndTheServiceRanges(t *testing.T) {
	for says, api := range map[string]*fake.Clientset{
		"reading the API server's client CA": failing(fakeAPI(nil), "configmaps", errors.New("no RBAC")),
		"the API server's client CA":         fakeAPI([]byte("garbage")),
		"reading the API server's Service":   failing(fakeAPI(nil), "services", errors.New("no RBAC")),
	} {
		v := newView(api, cacheFile(t))
		listNodes(t, v)
		_ = v.readFacts(t.Context())
		expect.Error(t, v.Settled(), says)
	}
}

func TestAFailedReadKeepsTheServiceRanges(t *testing.T) {
	api := fakeAPI(nil)
	v := newView(api, cacheFile(t))
	expect.OK(t, v.readFacts(t.Context()))
	failing(api, "services", errors.New("timed out"))
	expect.Error(t, v.readFacts(t.Context()), "timed out")
	expect.OK(t, expect.True(len(v.Facts(policy.Orders{}, time.Now()).ServiceCIDRs) == 1, "the range to be kept"))
}

func apiServerNames(c *x509.Certificate) {
	c.DNSNames, c.IPAddresses = []string{"api.example"}, []net.IP{{127, 0, 0, 1}}
}

func TestTheNamesInTheAPIServersFileAreReserved(t *testing.T) {
	file, _ := testpki.CA("ca").Leaf(apiServerNames).Files(t)
	v := testpki.Must(NewView(Options{APIServerCert: file}))
	expect.Equal(t, v.Facts(policy.Orders{}, time.Now()).APIServer.Strings(), []string{"api.example", "127.0.0.1"})

	_, err := NewView(Options{APIServerCert: file + ".absent"})
	expect.OK(t, err)
	_, err = NewView(Options{APIServerCert: testpki.Write(t, file, "garbage")})
	expect.Error(t, err, "policy.apiServerCert")
}

func TestTheNamesThatTheAPIServerPresentsAreReserved(t *testing.T) {
	ca := testpki.CA("ca")
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{Certificates: []tls.Certificate{ca.Leaf(apiServerNames).TLS()}}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	caFile, _ := ca.Files(t)
	kubeconfig := testpki.Write(t, filepath.Join(t.TempDir(), "kubeconfig"), `{current-context: a, contexts: [{name: a, context: {cluster: a}}],
clusters: [{name: a, cluster: {server: "`+server.URL+`", certificate-authority: "`+caFile+`"}}]}`)
	v := testpki.Must(NewView(Options{API: testpki.Must(Connect(kubeconfig, false)), CacheFile: cacheFile(t), Log: slog.New(slog.DiscardHandler)}))
	expect.Eventually(t, func() error {
		return expect.True(apierrors.IsNotFound(v.readFacts(t.Context())), "an answer from the server")
	})
	expect.Equal(t, v.Facts(policy.Orders{}, time.Now()).APIServer.Strings(), []string{"api.example", "127.0.0.1"})
}
