package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	certsv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// checkRivals looks for other ways to a certificate, which pass by kubelet-ca's policy and its CA.
func (e *exam) checkRivals(ctx context.Context, c *check) error {
	if e.replicasErr != nil {
		return e.replicasErr
	}
	if !e.installed() {
		c.skip("kubelet-ca is not running")
		return nil
	}
	deployments, err := e.Client.AppsV1().Deployments(metav1.NamespaceAll).List(ctx, metav1.ListOptions{ResourceVersion: "0"})
	// A viewer may not, since Deployments have tenants' settings. An approver at work still shows in the requests.
	hidden := apierrors.IsForbidden(err)
	if hidden {
		deployments = &appsv1.DeploymentList{}
	} else if err != nil {
		return fmt.Errorf("listing Deployments: %w", err)
	}
	for i := range deployments.Items {
		d := &deployments.Items[i]
		names := d.Name
		for _, container := range d.Spec.Template.Spec.Containers {
			names += " " + container.Image
		}
		approver := slices.ContainsFunc([]string{"kubelet-csr-approver", "kubelet-serving-cert-approver", "kubelet-rubber-stamp"},
			func(known string) bool { return strings.Contains(names, known) })
		if approver && (d.Spec.Replicas == nil || *d.Spec.Replicas > 0) {
			c.add(fail, "kubectl -n "+d.Namespace+" scale deployment "+d.Name+" --replicas 0", "%s/%s also approves kubelets' requests, and races kubelet-ca", d.Namespace, d.Name)
		}
	}
	requests, err := e.requestsTo(ctx, certsv1.KubeletServingSignerName)
	if err != nil {
		return err
	}
	var others []string
	severity := warn
	for i := range requests {
		approval, ok := kube.Condition(&requests[i], certsv1.CertificateApproved)
		if ok && approval.Reason != kube.ApprovedReason && e.isOursToApprove(&requests[i]) {
			others = append(others, requests[i].Name+" ("+approval.Reason+")")
			if e.passedByKeylessServers(approval.LastUpdateTime.Time) {
				severity = fail
			}
		}
	}
	if len(others) > 0 {
		c.add(severity, "stop that approver, unless it was you", "someone else approved %s", text.List(others, 3))
	}
	if c.Result == pass && hidden {
		c.skip("nobody else has approved a request lately, but only someone who may list all Deployments can look for an idle approver")
	} else if c.Result == pass {
		c.summarize("no other approver was seen")
	}
	return nil
}

// isOursToApprove leaves out a virtual kubelet's request, since some approve their own. With a CA, the check on the other signer covers all but nodes.
func (e *exam) isOursToApprove(request *certsv1.CertificateSigningRequest) bool {
	if strings.HasPrefix(request.Spec.Username, policy.NodePrefix) {
		return true
	}
	name := policy.ClaimedName(request.Spec.Request)
	virtual := slices.ContainsFunc(e.nodes, func(n fleet.Node) bool { return n.Name == name && !n.Machine })
	return replica.AnyKeyless(e.replicas) && !virtual
}

// passedByKeylessServers reports whether an approval at that time took the place of the policy, with nothing left to stop it.
func (e *exam) passedByKeylessServers(at time.Time) bool {
	return slices.ContainsFunc(e.replicas, func(r replica.Status) bool {
		return r.Keyless && r.CSRMode != string(serverconfig.Observe) && at.After(r.Started)
	})
}

func (e *exam) checkSigner(ctx context.Context, c *check) error {
	if e.replicasErr == nil && !e.installed() {
		c.skip("kubelet-ca is not running")
		return nil
	}
	programs, err := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.ControllerManager)
	if err != nil {
		return err
	}
	if replica.AnyKeyless(e.replicas) {
		e.checkSignerOfKeyless(programs, c)
		return nil
	}
	if len(programs) == 0 {
		return errors.New("kube-controller-manager has no Pod on a control-plane Node, so its flags cannot be read")
	}
	if i := slices.IndexFunc(programs, fleet.Program.SignsServing); i >= 0 {
		c.add(warn, "to bind every approver to the policy, turn that signer off: "+e.onControlPlane(enable),
			"%s signs any kubelet-serving request that someone else approves, with the cluster CA", programs[i])
	}
	if c.Result == pass {
		c.summarize("kube-controller-manager does not sign kubelet-serving requests")
	}
	return nil
}

const signerOnFix = "have kube-controller-manager sign kubelet-serving requests; if kubelet-ca turned that off, run " + enable

func (e *exam) checkSignerOfKeyless(programs []fleet.Program, c *check) {
	programs = slices.DeleteFunc(programs, func(p fleet.Program) bool { return p.Unreadable != nil })
	for _, p := range programs {
		if !p.SignsServing() {
			c.add(fail, signerOnFix, "the servers only approve, and %s does not sign what they approve", p)
		}
	}
	if len(programs) == 0 {
		c.skip("kube-controller-manager's flags cannot be read; the check csrs fails if an approved request is not signed")
	} else if c.Result == pass {
		c.summarize("kube-controller-manager is set to sign what the servers approve")
	}
}
