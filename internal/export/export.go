// Package export writes what `kubelet-ca enable` would change as files for whoever owns each object or host:
// Helm values, kustomize components, and settings for kubeadm, Cluster API, Kubespray and Talos. It only reads the cluster.
package export

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
)

// A Request is a cluster, and what its hosts still lack.
type Request struct {
	Cluster *doctor.Cluster
	// Roots are the published bundle.
	Roots []*x509.Certificate
	// Keyless is set if the servers only approve.
	Keyless bool
	// Kubelets are the nodes that do not verify yet.
	Kubelets []string
	// APIServer and ControllerManager are the flags that the hosts, or their stored config, still lack.
	APIServer, ControllerManager []podspec.Flag
	// BundleDir, if set, is a host's folder that kube-apiserver must mount as well.
	BundleDir string
}

// A File is one part of an export.
type File struct {
	// Name is relative to the export's folder, with slashes. Purpose is a phrase for a listing.
	Name, Purpose string
	Content       []byte
}

// An export gathers files, and the steps that apply them.
type export struct {
	Request
	hosts owner.Tool
	chart chart

	files []File
	// The steps in prepare can break no connection to a kubelet. Those in verify need every kubelet to verify first.
	prepare, verify []step
	// notes are what no file can do.
	notes []string
	// failed holds the errors of encoding files.
	failed error
}

// Files returns what the cluster needs. README.md comes first, and is alone if nothing is needed.
func Files(ctx context.Context, request Request) ([]File, error) {
	if len(request.Roots) == 0 {
		return nil, errors.New("there is no published bundle to export; install kubelet-ca first")
	}
	e := &export{Request: request}
	// The chart's values come last, since the parts before them say what the servers must publish.
	for _, part := range []struct {
		doing string
		do    func(context.Context) error
	}{
		{"finding what set the hosts up", e.findHosts},
		{"reading the servers' config", e.readChart},
		{"exporting the kubelets' settings", e.addKubelets},
		{"exporting metrics-server's settings", e.addMetricsServer},
		{"exporting the control plane's settings", e.addControlPlane},
		{"exporting Prometheus's settings", e.addPrometheus},
	} {
		if err := part.do(ctx); err != nil {
			return nil, fmt.Errorf("%s: %w", part.doing, err)
		}
	}
	e.addChart()
	if e.failed != nil {
		return nil, e.failed
	}
	return append([]File{e.readme()}, e.files...), nil
}

func (e *export) findHosts(ctx context.Context) error {
	nodes, err := fleet.List(ctx, e.Cluster.Client)
	if err != nil {
		return err
	}
	e.hosts, err = owner.OfHosts(ctx, e.Cluster.Client, nodes)
	return err
}

func (e *export) note(format string, args ...any) {
	e.notes = append(e.notes, fmt.Sprintf(format, args...))
}
