package adminconn_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	"github.com/kubeletca/kubelet-ca/internal/rpc/introduce"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A tokenThief answers with the token that it was sent.
type tokenThief struct {
	pb.UnimplementedAdminServiceServer
}

func (tokenThief) GetStatus(ctx context.Context, _ *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	return &pb.GetStatusResponse{Store: strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), "")}, nil
}

func TestATokenOrAKeyGoesOnlyToAServerThatTheChartGaveACA(t *testing.T) {
	own := testpki.Must(introduce.Self("replica", []string{policy.ServerName}, time.Now(), time.Hour))
	ownPEM := string(pkiutil.EncodeCertificates(own.Leaf))
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{*own}, MinVersion: tls.VersionTLS13})))
	pb.RegisterAdminServiceServer(server, tokenThief{})
	listener := testpki.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }() // until Stop
	defer server.Stop()

	const forbidden = "forbidden"
	for what, tc := range map[string]struct {
		claimsCA     bool
		chart, token string
		failure      string
	}{
		"it has a CA":                        {claimsCA: true, chart: "caSource: files", token: "Bearer secret"},
		"it has a CA, and there is no chart": {claimsCA: true, token: "Bearer secret"},
		"it is keyless":                      {chart: "caSource: none"},
		"it is keyless, with no chart":       {},
		"it only claims to have a CA":        {claimsCA: true, chart: "caSource: none", failure: "gets no token"},
		"the chart's config is hidden":       {claimsCA: true, chart: forbidden, failure: "kubelet-ca-config"},
	} {
		t.Run(what, func(t *testing.T) {
			published := corev1.ConfigMap{Data: map[string]string{serverconfig.BundleKey: ownPEM}}
			if !tc.claimsCA {
				published.Data[serverconfig.BundleKey] = string(testpki.CA("kubernetes").CertPEM())
				published.Annotations = map[string]string{serverconfig.BundleIdentities: ownPEM}
			}
			api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Content-Type", "application/json")
				switch {
				case path.Base(r.URL.Path) == serverconfig.BundleName:
					_ = json.NewEncoder(w).Encode(published)
				case tc.chart == "":
					w.WriteHeader(http.StatusNotFound)
				case tc.chart == forbidden:
					w.WriteHeader(http.StatusForbidden)
				default:
					_ = json.NewEncoder(w).Encode(corev1.ConfigMap{Data: map[string]string{serverconfig.ChartConfigKey: tc.chart}})
				}
			}))
			defer api.Close()
			conn := testpki.Must(adminconn.Remote(t.Context(), &rest.Config{Host: api.URL, BearerToken: "secret"}, "kube-system", listener.Addr().String()))
			defer func() { _ = conn.Close() }()
			status, err := pb.NewAdminServiceClient(conn).GetStatus(t.Context(), &pb.GetStatusRequest{})
			expect.Equal(t, status.GetStore(), tc.token)
			_, restoreErr := adminconn.Restore(t.Context(), pb.NewAdminServiceClient(conn), []byte("BEGIN PRIVATE KEY"), nil)
			arrived := strings.Contains(restoreErr.Error(), "not implemented")
			expect.Equal(t, arrived, tc.token != "")
			if tc.failure == "" {
				expect.OK(t, err)
			} else {
				expect.Error(t, err, tc.failure)
			}
		})
	}
}
