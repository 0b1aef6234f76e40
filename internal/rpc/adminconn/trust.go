package adminconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/chartconfig"
	"github.com/kubeletca/kubelet-ca/internal/rpc/introduce"
)

// serverRoots returns what verifies the servers: the certificates of keyless ones, or else the bundle.
func serverRoots(ctx context.Context, client kubernetes.Interface, namespace string) (roots []*x509.Certificate, keyless bool, _ error) {
	object, err := client.CoreV1().ConfigMaps(namespace).Get(ctx, serverconfig.BundleName, metav1.GetOptions{})
	if err != nil {
		return nil, false, fmt.Errorf("in the namespace %s: %w", namespace, err)
	}
	if identities := bundle.Identities(object); len(identities) > 0 {
		return identities, true, nil
	}
	roots, err = bundle.CertificatesIn(object, serverconfig.BundleKey)
	return roots, false, err
}

// chartIsKeyless does not go by what the servers publish. A keyless one may be on a worker, which could claim to have a CA to be sent a token.
func chartIsKeyless(ctx context.Context, client kubernetes.Interface, namespace string) (bool, error) {
	var config struct{ CASource string }
	if _, err := chartconfig.Read(ctx, client, namespace, &config); err != nil {
		return false, fmt.Errorf("reading the ConfigMap %s/%s, which says whether a server may be sent a token: %w", namespace, serverconfig.ChartConfigName, err)
	}
	return config.CASource == string(serverconfig.NoCA), nil
}

// An introducer gives a client certificate to a caller whose kubeconfig has none.
type introducer struct {
	client kubernetes.Interface
	// own may be nil.
	own func(*tls.CertificateRequestInfo) (*tls.Certificate, error)

	mu      sync.Mutex
	filed   *tls.Certificate
	filedAt time.Time
}

// refileAfter leaves an introduction time to outlast its connection, by a server's clock that is five minutes ahead.
const refileAfter = introduce.Lifetime / 4

func (i *introducer) certificate(info *tls.CertificateRequestInfo) (*tls.Certificate, error) {
	if i.own != nil {
		if cert, err := i.own(info); err != nil || (cert != nil && len(cert.Certificate) > 0) {
			return cert, err
		}
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.filed == nil || time.Since(i.filedAt) > refileAfter {
		filed, err := introduce.File(info.Context(), i.client)
		if err != nil {
			return nil, err
		}
		i.filed, i.filedAt = filed, time.Now()
	}
	return i.filed, nil
}
