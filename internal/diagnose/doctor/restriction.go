package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

// RestrictionFix is how to turn NodeRestriction on.
const RestrictionFix = "add NodeRestriction to --enable-admission-plugins of every kube-apiserver; under Kubespray, to kube_apiserver_enable_admission_plugins"

// A Restriction is what is known of the admission plugin NodeRestriction. Without that plugin a worker can
// rewrite any Node, and label its own as the control plane's, so nothing that a Node or a mirror Pod says has a known author.
type Restriction struct {
	Off bool
	// Evidence is what showed that it is on or off.
	Evidence string
}

// NodeRestriction asks the API server itself if the caller may, and reads every kube-apiserver's flags. It fails if neither tells.
func (c *Cluster) NodeRestriction(ctx context.Context) (Restriction, error) {
	seen, tryErr := c.tryAsNode(ctx)
	if seen.Off {
		return seen, nil
	}
	programs, findErr := fleet.FindPrograms(ctx, c.Client, c.Dynamic, fleet.APIServer)
	readable := slices.DeleteFunc(slices.Clone(programs), func(p fleet.Program) bool { return p.Unreadable != nil })
	lacking := slices.DeleteFunc(slices.Clone(readable), fleet.Program.RestrictsNodes)
	switch {
	// Only one kube-apiserver answered. If no flags account for its answer, they say nothing of the others either.
	case tryErr == nil && (len(lacking) == 0 || len(lacking) == len(programs)):
		return seen, nil
	case len(lacking) > 0:
		return Restriction{Off: true, Evidence: lacking[0].String() + " does not name it in --enable-admission-plugins"}, nil
	case len(programs) > 0 && len(readable) == len(programs):
		return Restriction{Evidence: "every kube-apiserver names it in its flags"}, nil
	case findErr == nil:
		findErr = errors.New("kube-apiserver's flags cannot be read")
	}
	return Restriction{}, fmt.Errorf("cannot tell whether NodeRestriction is on: %w, and a dry run as a node did not show it: %s", findErr, tryErr.Error())
}

// AsNode returns a client that impersonates a node.
func (c *Cluster) AsNode(name string) (kubernetes.Interface, error) {
	if c.config == nil {
		return nil, errors.New("there is no kubeconfig")
	}
	config := rest.CopyConfig(c.config)
	config.Impersonate = rest.ImpersonationConfig{UserName: policy.NodePrefix + name, Groups: []string{policy.NodeGroup}}
	return kubernetes.NewForConfig(config)
}

// tryAsNode has a made-up node register with the control plane's label, in a dry run.
func (c *Cluster) tryAsNode(ctx context.Context) (Restriction, error) {
	const name = "kubelet-ca-dry-run"
	client, err := c.AsNode(name)
	if err != nil {
		return Restriction{}, err
	}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""}}}
	_, err = client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	switch {
	case err == nil:
		return Restriction{Off: true, Evidence: "in a dry run, the API server let a node give itself the control-plane label"}, nil
	// These are the plugin's words. RBAC refuses with the same code.
	case apierrors.IsForbidden(err) && strings.Contains(err.Error(), "is not allowed to set the following labels"):
		return Restriction{Evidence: "in a dry run, the API server refused a node the control-plane label"}, nil
	}
	return Restriction{}, err
}

func (e *exam) checkRestriction(ctx context.Context, c *check) error {
	restriction, err := e.NodeRestriction(ctx)
	switch {
	case err != nil:
		return err
	case restriction.Off:
		c.add(fail, RestrictionFix, "NodeRestriction is off, so any worker can rewrite other Nodes and pose as the control plane: %s", restriction.Evidence)
	default:
		c.summarize("NodeRestriction is on: %s", restriction.Evidence)
	}
	return nil
}
