// Package adminconn connects to AdminService, by the Unix socket or as a Kubernetes user.
package adminconn

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A refusal's list of blockers travels in the trailers, and a dry run's in the message.
const maxReply = 32 << 20

// retryWhenBusy waits out a server's limit on requests from one address, which a script soon meets. Such a refusal has changed nothing.
const retryWhenBusy = `{"methodConfig": [{"name": [{}], "retryPolicy": {
	"maxAttempts": 5, "initialBackoff": "0.6s", "maxBackoff": "2s", "backoffMultiplier": 1.5, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`

func dial(target string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient(target, append(options, grpc.WithUnaryInterceptor(withDeadline), grpc.WithDefaultServiceConfig(retryWhenBusy),
		grpc.WithMaxHeaderListSize(maxReply), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply)))...)
}

// statusTimeout is short, since `ca status` is what an operator runs when a server hangs.
const statusTimeout = time.Minute

func withDeadline(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	timeout := rpc.AdminTimeout
	if method == pb.AdminService_GetStatus_FullMethodName {
		timeout = statusTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return invoke(ctx, method, request, reply, conn, options...)
}

// Socket connects to the admin socket.
func Socket(ctx context.Context, path string) (*grpc.ClientConn, error) {
	connect := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	// Tried now, since gRPC would bury the cause.
	first, err := connect(ctx, "")
	if err != nil {
		return nil, fmt.Errorf("%w; run this as root on a server's host, or give --kubeconfig", err)
	}
	_ = first.Close()
	return dial("passthrough:///localhost", grpc.WithContextDialer(connect), grpc.WithTransportCredentials(local.NewCredentials()))
}

// Remote connects to a live replica, or to server if that is given. The
// cluster says where the replicas are and what verifies them, and the
// kubeconfig's credentials go only to a server that has been verified. With no
// route to any replica, it goes through the API server.
func Remote(ctx context.Context, config *rest.Config, namespace, server string) (*grpc.ClientConn, error) {
	return remote(ctx, config, namespace, server, "")
}

// Replica is Remote for one replica, which says that it is at address.
func Replica(ctx context.Context, config *rest.Config, namespace, name, address string) (*grpc.ClientConn, error) {
	return remote(ctx, config, namespace, address, name)
}

func remote(ctx context.Context, config *rest.Config, namespace, server, name string) (*grpc.ClientConn, error) {
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	published := func(ctx context.Context) ([]*x509.Certificate, error) {
		roots, _, err := serverRoots(ctx, client, namespace)
		return roots, err
	}
	roots, keyless, err := serverRoots(ctx, client, namespace)
	if err != nil {
		return nil, fmt.Errorf("is kubelet-ca installed, and has a server started? Reading its bundle %w", err)
	}
	addresses := []resolver.Address{{Addr: server}}
	var options []grpc.DialOption
	if server == "" {
		if addresses, err = replicaAddresses(ctx, replica.Leases{Client: client, Namespace: namespace}); err != nil {
			return nil, err
		}
	}
	if through := (tunnel{config, client, namespace, name}); (server == "" || name != "") && !anyAnswers(ctx, addresses) && through.opens(ctx) {
		addresses, options = []resolver.Address{{Addr: policy.ServerName}}, through.options()
	}
	tlsConfig := &tls.Config{MinVersion: tls.VersionTLS13, ServerName: policy.ServerName, RootCAs: pkiutil.NewPool(roots...)}
	own, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, err
	}
	if own != nil {
		tlsConfig.GetClientCertificate = own.GetClientCertificate
	}
	wrapped, err := rest.HTTPWrappersForConfig(config, echo{})
	if err != nil {
		return nil, err
	}
	caller := bearer{wrapped: wrapped}
	if keyless {
		caller.withheld = true
		tlsConfig.GetClientCertificate = (&introducer{client: client, own: tlsConfig.GetClientCertificate}).certificate
	} else {
		caller.checkChart = func(ctx context.Context) (bool, error) { return chartIsKeyless(ctx, client, namespace) }
	}
	replicas := manual.NewBuilderWithScheme("replicas")
	replicas.InitialState(resolver.State{Addresses: addresses})
	return dial("replicas:///"+policy.ServerName, append(options, grpc.WithResolvers(replicas),
		grpc.WithTransportCredentials(&publishedTrust{TransportCredentials: credentials.NewTLS(tlsConfig), config: tlsConfig, read: published}),
		grpc.WithPerRPCCredentials(caller))...)
}

// publishedTrust reads the bundle again for each new connection, since a rotation can outlast the CAs that it began with.
type publishedTrust struct {
	credentials.TransportCredentials
	config *tls.Config
	read   func(context.Context) ([]*x509.Certificate, error)
	latest atomic.Pointer[x509.CertPool]
}

// rereadTimeout leaves most of gRPC's time for the handshake itself.
const rereadTimeout = 3 * time.Second

func (p *publishedTrust) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	readCtx, cancel := context.WithTimeout(ctx, rereadTimeout)
	defer cancel()
	if roots, err := p.read(readCtx); err == nil { // otherwise the last bundle has to do
		p.latest.Store(pkiutil.NewPool(roots...))
	}
	config := p.config.Clone()
	config.RootCAs = cmp.Or(p.latest.Load(), config.RootCAs)
	return credentials.NewTLS(config).ClientHandshake(ctx, authority, conn)
}

func (p *publishedTrust) Clone() credentials.TransportCredentials { return p }

func replicaAddresses(ctx context.Context, leases replica.Leases) ([]resolver.Address, error) {
	live, err := leases.Live(ctx)
	if err != nil {
		return nil, err
	}
	if len(live) == 0 {
		return nil, fmt.Errorf("no server has a live Lease in the namespace %s", leases.Namespace)
	}
	// The first that answers is used, and one that cannot issue may refuse a step that another would take.
	var able, unable []resolver.Address
	for i := range live {
		if address := (resolver.Address{Addr: live[i].Address}); live[i].CanIssue {
			able = append(able, address)
		} else {
			unable = append(unable, address)
		}
	}
	return append(able, unable...), nil
}

// bearer gets a token as client-go would, exec plugins included, by showing its wrappers a request that goes nowhere.
type bearer struct {
	wrapped http.RoundTripper
	// withheld is set for a keyless server. For any other, checkChart reports whether it should have been one.
	withheld   bool
	checkChart func(context.Context) (bool, error)
}

func (bearer) RequireTransportSecurity() bool { return true }

func (b bearer) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+policy.ServerName, http.NoBody)
	if err != nil {
		return nil, err
	}
	response, err := b.wrapped.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	sent := response.Request.Header
	if sent.Get("Impersonate-User") != "" {
		err = errors.New("the kubeconfig impersonates a user, which kubelet-ca does not support")
	}
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return nil, err
	}
	token := sent.Get("Authorization")
	hasKeys := ctx.Value(carriesKeys{}) != nil
	if hasKeys && b.withheld {
		return nil, errors.New("the backup has a CA's key in it, and is not sent to servers that only approve")
	}
	if (token == "" && !hasKeys) || b.withheld {
		return map[string]string{}, nil
	}
	keyless, err := b.checkChart(ctx)
	if keyless {
		err = errors.New("the chart's servers have no CA, but the one that answered has; it gets no token or key, so try again when their rollout has ended")
	}
	if err != nil {
		return nil, err
	}
	return map[string]string{"authorization": token}, nil
}

type echo struct{}

func (echo) RoundTrip(request *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: request}, nil
}
