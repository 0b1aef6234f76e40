package rollout

import (
	"context"
	"crypto/x509"
	"path/filepath"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/export"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
)

// An Export is what `enable --export` wrote. Its JSON form is a promise.
type Export struct {
	Cluster string         `json:"cluster"`
	Files   []ExportedFile `json:"files"`
	// Left is what must be mended before the files are applied, and Open what they do not close.
	Left []string `json:"left"`
	Open []string `json:"open"`
}

// An ExportedFile is one for the owner of an object.
type ExportedFile struct {
	Path    string `json:"path"`
	Purpose string `json:"purpose"`
}

// Export writes each change in its owner's format, and changes nothing in the cluster.
func (r *Rollout) Export(ctx context.Context, dir string) (*Export, error) {
	plan, roots, err := r.begin(ctx)
	if err != nil {
		return nil, err
	}
	plan.export = &export.Request{Cluster: r.Cluster, Roots: roots, Keyless: plan.keyless}
	if err := r.exportKubelets(ctx, plan, roots); err != nil {
		return nil, err
	}
	if err := r.planAPIServersOn(ctx, plan, roots); err != nil {
		return nil, err
	}
	if plan.keyless {
		_, err = r.planSignerForKeyless(ctx, plan)
	} else {
		err = r.planSigners(ctx, plan, true)
	}
	if err != nil {
		return nil, err
	}
	files, err := export.Files(ctx, *plan.export)
	if err != nil {
		return nil, err
	}
	if err := export.Write(dir, files); err != nil {
		return nil, err
	}
	written := &Export{Cluster: plan.Cluster, Left: plan.Left, Open: plan.Open}
	for _, file := range files {
		written.Files = append(written.Files, ExportedFile{filepath.Join(dir, file.Name), file.Purpose})
	}
	return written, nil
}

func (r *Rollout) exportKubelets(ctx context.Context, plan *Plan, roots []*x509.Certificate) error {
	kubelets, err := r.selected(ctx, roots)
	if err != nil {
		return err
	}
	previews, err := r.previews(ctx)
	if err != nil {
		return err
	}
	for _, k := range kubelets {
		if k.verdict != probe.OK && k.Machine {
			plan.export.Kubelets = append(plan.export.Kubelets, k.Name)
		}
		if preview := previews[k.Name]; preview.GetReason() != "" {
			plan.leave("%s, which would be refused with %s, so mend that before you apply anything: %s", k.Name, preview.GetReason(), strings.TrimSuffix(preview.GetMessage(), "."))
		}
	}
	return nil
}

// exportChange asks for a change that a host or kubeadm's config lacks.
func (r *Rollout) exportChange(ctx context.Context, plan *Plan, change flagChange) error {
	stored, err := r.clusterConfig(ctx)
	if err != nil {
		return err
	}
	needed := len(change.jobs) > 0
	if stored != nil {
		edited, err := change.editStored(stored.ConfigMap)
		if err != nil {
			return err
		}
		// What kubelet-ca wrote there is not in the files of a tool that will write it again.
		onlyOurs := plan.hosts.WritesControlPlane() && owner.WeManage(stored.ConfigMap)
		needed = needed || onlyOurs || edited != stored.ConfigMap.Data[stored.Key]
	}
	switch {
	case !needed:
	case change.component == fleet.APIServer:
		plan.export.APIServer = change.stored
		plan.export.BundleDir = change.mount
	default:
		plan.export.ControllerManager = change.stored
	}
	return nil
}

// Print implements term.Report.
func (e *Export) Print(page *term.Page) {
	page.Linef("Cluster: %s", e.Cluster)
	for _, file := range e.Files {
		page.Linef("Wrote %s: %s", file.Path, file.Purpose)
	}
	for _, left := range e.Left {
		page.Verdictf(false, "Left: %s.", left)
	}
	for _, open := range e.Open {
		page.Verdictf(false, "Still open: %s.", open)
	}
	page.Linef("Nothing in the cluster was changed.")
}
