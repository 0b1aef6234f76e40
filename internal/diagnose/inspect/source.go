// Package inspect describes a certificate chain from a file or a live address.
package inspect

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// Fetch reads a file, or else dials HOST:PORT, whose host it also returns.
func Fetch(ctx context.Context, source string, timeout time.Duration) (chain []*x509.Certificate, host string, err error) {
	address := strings.TrimSuffix(strings.TrimPrefix(source, "https://"), "/")
	host, _, splitErr := net.SplitHostPort(address)
	if _, err := os.Lstat(source); err == nil || splitErr != nil || strings.Contains(address, "/") {
		chain, err = pkiutil.ReadCertificates(source)
		return chain, "", err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if chain, err = probe.Chain(ctx, address); err != nil {
		return nil, "", fmt.Errorf("%s: %w", address, err)
	}
	return chain, host, nil
}

// HostRoots returns the first trust that a server, an agent or kubeadm keeps on this host, and its path; or nothing.
func HostRoots() ([]*x509.Certificate, string) {
	for _, path := range []string{"/var/lib/kubelet-ca/bundle/ca.crt", "/var/lib/kubelet-ca-agent/ca.crt", "/etc/kubernetes/pki/ca.crt"} {
		if roots, err := pkiutil.ReadCertificates(path); err == nil {
			return roots, path
		}
	}
	return nil, ""
}
