package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// An Expulsion is the operator's order to put a node out of the cluster.
type Expulsion struct {
	Node, Reason string
	// Force allows a control-plane Node.
	Force            bool
	RestartVerifiers bool
	// Impersonating has the node's rights.
	Impersonating kubernetes.Interface
	// Logs connects to every replica's audit log.
	Logs func(pb.AdminServiceClient) (history.Logs, error)
}

// An expelling is an Expulsion under way.
type expelling struct {
	*Rollout
	Expulsion
	plan *Plan
	ban  *ban.Ban
	// revision is that of the keyset with the denial, or 0 while no server has stored one.
	revision uint64
	// recorded is how much of the ban's list this run has put in the audit log.
	recorded int
	// renewing is set if no ban was in force when the plan was made.
	renewing bool
	// unrestricted is set if NodeRestriction is off.
	unrestricted bool
	// cutOff is set once the node was seen to have lost its rights in Kubernetes.
	cutOff bool
}

const (
	// expelPatience bounds each wait, so that what does not answer cannot keep the later steps from a thief for long.
	expelPatience = 30 * time.Second

	dropFinalizers = `{"metadata": {"finalizers": null}}`
)

// PlanExpulsion returns the steps that take a node's rights away. They go on without a server, since Kubernetes' part matters most.
func (r *Rollout) PlanExpulsion(ctx context.Context, order Expulsion) (*Plan, error) {
	if len(validation.IsDNS1123Subdomain(order.Node)) > 0 {
		return nil, fmt.Errorf("%q is not a node's name", order.Node)
	}
	if len(order.Reason) > rpc.MaxReason {
		return nil, fmt.Errorf("the reason is over %d bytes", rpc.MaxReason)
	}
	e := &expelling{Rollout: r, Expulsion: order, plan: newPlan(r.Host)}
	pods, err := e.identify(ctx)
	if err != nil {
		return nil, err
	}
	e.plan.Ban = e.ban
	if restriction, _ := e.NodeRestriction(ctx); restriction.Off { // where nothing tells, doctor says so
		e.unrestricted = true
		e.ban.Reopen()
		e.exposedMore("NodeRestriction was off, so it could reach every Secret and service account")
	}
	if slices.ContainsFunc(pods, e.isServer) {
		e.exposedMore("it hosted a kubelet-ca server, so it could change the keyset and the holds (docs/security.md)")
		e.plan.leave("a second run, since the server that answers this one may be the one on %s", e.Node)
	}
	_ = e.ban.CheckWatches(ctx, e.Client) // until it passes, the operator is told to restart

	e.plan.add(e.putBan, "Have Kubernetes refuse every write by %s, and every Pod for it", e.Node)
	e.plan.writes("the ValidatingAdmissionPolicy " + ban.ObjectName(e.Node) + ", and its binding")
	e.plan.add(e.deny, "Have the servers deny it, end its holds, and record what it could reach")
	e.plan.add(e.deleteNode, "Delete its Node, and drop any finalizer that keeps it")
	e.plan.add(e.deletePods, "Delete its %s in the same way, with no wait for them to stop", text.Count(len(pods), "Pod"))
	e.plan.add(e.check, "Check that it can write nothing, get no token and read no Secret, and that no replica serves it")
	if e.RestartVerifiers {
		e.planEndOfWatches(ctx)
	}
	return e.plan, nil
}

// identify takes only a name, and only one that a node has had. An address or a provider's ID on a Node is the thief's own word.
func (e *expelling) identify(ctx context.Context) ([]corev1.Pod, error) {
	node, registered, err := fleet.Read(ctx, e.Client, e.Node)
	if err != nil {
		return nil, err
	}
	const notEnough = "its host has the cluster CA's key and etcd's data, so whoever controls it is an administrator under any name. " +
		"To expel it is not enough: replace the CA, the service accounts' key and every Secret, or build a new cluster"
	if node.ControlPlane && !e.Force {
		return nil, fmt.Errorf("%s is a control-plane Node; %s. --force expels it all the same", e.Node, notEnough)
	}
	banned, err := e.readBan(ctx)
	if err != nil {
		return nil, err
	}
	if node.ControlPlane {
		e.exposedMore("it was a control-plane Node; " + notEnough)
	}
	certificates := e.certificates(ctx)
	e.ban.Add(e.unrecordedCertificates(ctx))
	e.ban.Add(certificates...)
	// A thief can make this slow, and the ban must not wait for it. The steps look again.
	brief, cancel := context.WithTimeout(ctx, expelPatience/3)
	defer cancel()
	pods, err := ban.PodsOn(brief, e.Client, e.Node)
	if err != nil {
		e.doubt("the plan lacks its Pods: %v", err)
	}
	_ = e.addReach(brief, pods)
	if !registered && !banned && len(pods)+len(certificates) == 0 && !e.denied(ctx) {
		unknown := "no Node, Pod or valid certificate has the name " + e.Node + ". `kubelet-ca nodes describe` finds a node's name from its address or ID"
		return nil, errors.New(strings.Join(append([]string{unknown}, e.plan.Open...), "; "))
	}
	return pods, nil
}

// readBan starts from an earlier run's ban, if there is one.
func (e *expelling) readBan(ctx context.Context) (found bool, _ error) {
	earlier, err := ban.Get(ctx, e.Client, e.Node)
	if err != nil {
		return false, err
	}
	bound, err := ban.Bound(ctx, e.Client, e.Node)
	if err != nil {
		return false, err
	}
	e.ban = cmp.Or(earlier, &ban.Ban{Node: e.Node})
	e.ban.Reason = cmp.Or(text.Printable(e.Reason), e.ban.Reason)
	e.renewing = earlier == nil || !bound
	if e.renewing {
		e.ban.At = time.Now().UTC().Truncate(time.Second)
		e.ban.Reopen()
	}
	return earlier != nil || bound, nil
}

func (e *expelling) isServer(pod corev1.Pod) bool {
	return pod.Namespace == e.Namespace && pod.Spec.ServiceAccountName == "kubelet-ca"
}

// insist is persist for a step of an expulsion. It does not wait for rights that the operator lacks.
func (e *expelling) insist(ctx context.Context, attempt func() error) error {
	return e.persist(ctx, min(expelPatience, e.Timeout), func() error {
		err := attempt()
		if _, granted := errors.AsType[ban.GrantError](err); granted || apierrors.IsForbidden(err) {
			return final{err}
		}
		return err
	})
}

func (e *expelling) storeBan(ctx context.Context) error {
	if err := e.insist(ctx, func() error { return ban.Put(ctx, e.Client, e.ban) }); err != nil {
		return fmt.Errorf("storing the ban: %w", err)
	}
	return nil
}

// putBan waits until the ban bites, or the node could register again once its Node is deleted.
func (e *expelling) putBan(ctx context.Context) error {
	// The operator may have taken a while to answer.
	if e.renewing {
		e.ban.At = time.Now().UTC().Truncate(time.Second)
		e.ban.Add(e.unrecordedCertificates(ctx))
	}
	if err := e.storeBan(ctx); err != nil {
		return err
	}
	err := e.insist(ctx, func() error { return ban.CheckWrites(ctx, e.Impersonating, e.Node) })
	_, _ = e.saveReach(ctx) // the step that deletes the Pods tries again
	if err != nil {
		e.plan.leave("the ban is stored, but was not seen to work: %v", err)
		return errLeft
	}
	return nil
}

// overdue reports whether the controllers have had their time with a deleted object. A thief can add finalizers too.
func (e *expelling) overdue(began time.Time) bool {
	return time.Since(began) > min(expelPatience, e.Timeout)/6
}

func (e *expelling) deleteNode(ctx context.Context) error {
	nodes := e.Client.CoreV1().Nodes()
	began := time.Now()
	err := e.insist(ctx, func() error {
		if e.overdue(began) {
			_, _ = nodes.Patch(ctx, e.Node, types.MergePatchType, []byte(dropFinalizers), metav1.PatchOptions{}) // the deletion shows whether it worked
		}
		if err := nodes.Delete(ctx, e.Node, metav1.DeleteOptions{}); err != nil {
			return kube.UnlessGone(err)
		}
		return errors.New("it is still there")
	})
	if err != nil {
		e.plan.leave("the Node %s: %v", e.Node, err)
		return errLeft
	}
	return nil
}

func (e *expelling) deletePods(ctx context.Context) error {
	began := time.Now()
	err := e.insist(ctx, func() error {
		pods, err := e.saveReach(ctx)
		if err != nil || len(pods) == 0 {
			return err
		}
		var failures []error
		for i := range pods {
			failures = append(failures, e.deletePod(ctx, &pods[i], e.overdue(began)))
		}
		return cmp.Or(cmp.Or(failures...), fmt.Errorf("%s/%s is still there", pods[0].Namespace, pods[0].Name))
	})
	if err != nil {
		e.plan.leave("the Pods on %s: %v", e.Node, err)
		return errLeft
	}
	return nil
}

// deletePod spares a Pod of the same name that a StatefulSet has made on another node since.
func (e *expelling) deletePod(ctx context.Context, pod *corev1.Pod, overdue bool) error {
	pods := e.Client.CoreV1().Pods(pod.Namespace)
	if overdue {
		patch := fmt.Sprintf(`{"metadata": {"uid": %q, "finalizers": null}}`, pod.UID)
		_, _ = pods.Patch(ctx, pod.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}) // the next list shows whether it worked
	}
	err := pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
	if apierrors.IsConflict(err) {
		return nil
	}
	return kube.UnlessGone(err)
}

func (e *expelling) check(ctx context.Context) error {
	err := e.insist(ctx, func() error {
		if err := ban.CheckGone(ctx, e.Client, e.Node); err != nil {
			return err
		}
		if err := ban.CheckWrites(ctx, e.Impersonating, e.Node); err != nil {
			return err
		}
		return e.ban.CheckRights(ctx, e.Client, e.Impersonating)
	})
	e.cutOff = err == nil
	if granted, ok := errors.AsType[ban.GrantError](err); ok {
		e.exposedMore("RBAC let it read Secrets in " + text.List(granted.Namespaces, 5) + ", which are not listed")
	}
	if !e.cutOff {
		e.ban.Reopen()
	} else if err := e.seenOut(ctx); err != nil {
		e.doubt("the end of its watches cannot be seen: %v", err)
	}
	if err := e.storeBan(ctx); err != nil {
		return err
	}
	recordErr := e.record(ctx)
	if err == nil {
		err = e.insist(ctx, func() error { return e.checkServers(ctx) })
	}
	if err != nil {
		e.plan.leave("%s was not seen to be out: %v", e.Node, err)
		return errLeft
	}
	return recordErr
}

// noteBans tells an operator who is on the way to uninstalling.
func (r *Rollout) noteBans(ctx context.Context, plan *Plan) {
	if bans, _ := ban.List(ctx, r.Client); len(bans) > 0 { // doctor reports an error
		plan.note("These nodes stay expelled, even once kubelet-ca is uninstalled: %s. After that, `%s` lifts every ban", text.List(bans.Nodes(), 10), ban.LiftAll)
	}
}
