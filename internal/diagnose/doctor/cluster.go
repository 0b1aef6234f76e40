// Package doctor examines a cluster from outside, with a kubeconfig alone. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/chartconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/provider/ranges"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A Cluster is what to examine, and how.
type Cluster struct {
	Client  kubernetes.Interface
	Dynamic dynamic.Interface
	// Host is the API server's URL.
	Host string
	// KubeconfigCA is the PEM that verifies the API server.
	KubeconfigCA []byte
	// Namespace is where the servers would be.
	Namespace string
	// Roots and Survey.Preference, if set, override what is found in the cluster.
	Roots  []*x509.Certificate
	Survey fleet.Survey
	// Server, if set, connects to a server. That adds detail and a way to the kubelets, so it may fail.
	Server func(context.Context) (pb.AdminServiceClient, error)
	// Resolver is DNS. Connect sets it to this host's.
	Resolver ranges.Resolver

	// config is how Client was made, if Connect made it.
	config *rest.Config
}

// Connect returns the cluster of a kubeconfig. It calls nothing.
func Connect(config *rest.Config) (_ *Cluster, err error) {
	config = rest.CopyConfig(config)
	if err := rest.LoadTLSFiles(config); err != nil {
		return nil, fmt.Errorf("reading the kubeconfig's files: %w", err)
	}
	c := &Cluster{Host: config.Host, KubeconfigCA: config.CAData, Resolver: net.DefaultResolver, config: config}
	if c.Client, err = kubernetes.NewForConfig(config); err != nil {
		return nil, err
	}
	c.Dynamic, err = dynamic.NewForConfig(config)
	return c, err
}

// trust is a set of CAs, and where it came from.
type trust struct {
	roots []*x509.Certificate
	name  string
}

// clusterCA is what a pod's service account trusts.
func (c *Cluster) clusterCA(ctx context.Context) (trust, error) {
	roots, err := bundle.ConfigMapCertificates(ctx, c.Client, "kube-system", "kube-root-ca.crt", "ca.crt")
	if err != nil {
		var ownErr error
		if roots, ownErr = pkiutil.ParseCertificates(c.KubeconfigCA); ownErr != nil {
			return trust{}, fmt.Errorf("the cluster CA is not in the kubeconfig, nor %w; give --ca-file", err)
		}
	}
	return trust{roots, "the cluster CA"}, nil
}

// bundleOrClusterCA is what a verifier should trust.
func (c *Cluster) bundleOrClusterCA(ctx context.Context) (trust, error) {
	if c.Roots != nil {
		return trust{c.Roots, "--ca-file"}, nil
	}
	roots, err := bundle.Published(ctx, c.Client, c.Namespace)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return c.clusterCA(ctx)
	}
	return trust{roots, "the published bundle"}, err
}

// A NodeReport is what one kubelet serves.
type NodeReport struct {
	Name     string        `json:"name"`
	Address  string        `json:"address"`
	Verdict  probe.Verdict `json:"verdict"`
	Detail   string        `json:"detail,omitempty"`
	Issuer   string        `json:"issuer,omitempty"`
	NotAfter time.Time     `json:"notAfter,omitzero"`
	Serial   string        `json:"serial,omitempty"`
	// CA is the ID of the trusted CA that signed its certificate, if one did.
	CA string `json:"ca,omitempty"`
	// MachineID, Source and HeldAddresses are absent unless a server could be asked.
	MachineID     string         `json:"machineID,omitempty"`
	Source        machine.Source `json:"source,omitempty"`
	HeldAddresses []string       `json:"heldAddresses,omitempty"`

	KubeletVersion string `json:"kubeletVersion,omitempty"`

	chain []*x509.Certificate
	// leaving is set if its Node is NotReady, and is being deleted.
	leaving bool
	// virtual is set if its Node is not a machine's.
	virtual bool
}

// ListNodes probes the kubelets whose Nodes a label selector matches, where metrics-server would dial them.
// It says what it verified them against. identify has a server look each machine up, which costs calls to its source.
func (c *Cluster) ListNodes(ctx context.Context, selector string, identify bool) (reports []NodeReport, against string, err error) {
	nodes, err := fleet.Select(ctx, c.Client, selector)
	if err != nil {
		return nil, "", err
	}
	trusted, err := c.bundleOrClusterCA(ctx)
	if err != nil {
		return nil, "", err
	}
	var route fleet.Route
	// Someone who may list only Nodes gets the usual preference.
	if programs, err := fleet.FindPrograms(ctx, c.Client, c.Dynamic, fleet.MetricsServer); err == nil && len(programs) > 0 {
		route.Preference = fleet.Newest(programs).Route().Preference
	}
	known := c.askServer(ctx, identify)
	reports, err = c.Probe(ctx, nodes, route, trusted.roots)
	known.addTo(reports)
	return reports, trusted.name, err
}

// Rejected returns the kubelets that a verifier would fail on if it trusted roots, or with none, what it trusts now.
func (c *Cluster) Rejected(ctx context.Context, program fleet.Program, roots []*x509.Certificate) ([]NodeReport, error) {
	nodes, err := fleet.Select(ctx, c.Client, program.NodeSelector())
	if err = cmp.Or(program.Unreadable, err); err != nil {
		return nil, err
	}
	if roots == nil {
		replicas, _ := replica.Leases{Client: c.Client, Namespace: c.Namespace}.Live(ctx) // without them, a host's bundle is an unknown file
		trusted, err := c.trustOf(ctx, program, replicas)
		if err != nil {
			return nil, err
		}
		roots = trusted.roots
	}
	reports, err := c.Probe(ctx, nodes, program.Route(), roots)
	return slices.DeleteFunc(reports, func(r NodeReport) bool { return r.Verdict == probe.OK || r.leaving }), err
}

// MetricsSecret returns the TLS Secret that the chart's servers keep for the Service behind the metrics API, or "".
func (c *Cluster) MetricsSecret(ctx context.Context, service string) string {
	var config struct {
		Addons []struct{ Service, Secret, APIService string }
	}
	if _, err := chartconfig.Read(ctx, c.Client, c.Namespace, &config); err != nil {
		return ""
	}
	for _, addon := range config.Addons {
		if addon.APIService == kube.MetricsAPI && addon.Service == service {
			return addon.Secret
		}
	}
	return ""
}
