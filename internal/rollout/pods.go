package rollout

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
)

const (
	podLabel = "app.kubernetes.io/name"
	podName  = "kubelet-ca-task"
	// startTimeout is how long a Pod has to pull its image and start.
	startTimeout = 2 * time.Minute
)

// A runner runs tasks on nodes.
type runner struct {
	*Rollout
	namespace   string
	image       string
	pullPolicy  corev1.PullPolicy
	pullSecrets []corev1.LocalObjectReference
}

// newRunner pulls the agent's image as the chart pulls the server's.
func (r *Rollout) newRunner(ctx context.Context) (*runner, error) {
	servers, err := r.readWorkload(ctx)
	run := &runner{Rollout: r, namespace: servers.taskNamespace, image: r.Image, pullPolicy: corev1.PullIfNotPresent}
	if err == nil {
		spec := servers.pod
		run.image, run.pullSecrets = cmp.Or(run.image, servers.agentImage), spec.ImagePullSecrets
		run.pullPolicy = spec.Containers[0].ImagePullPolicy
		if r.Image == "" && run.image != "" && pinned(spec.Containers[0].Image) && !pinned(run.image) {
			return nil, fmt.Errorf("the server's image is pinned by its digest, but the agent's, %s, is not, and it runs as root on every host; "+
				"give its digest in the chart's agentImage, or in --image", run.image)
		}
	}
	if run.image == "" {
		return nil, errors.Join(errors.New("the chart does not name the agent's image; give --image"), err)
	}
	return run, nil
}

func pinned(image string) bool { return strings.Contains(image, "@") }

// pod returns the Pod for a task. A node has one at a time, since its name comes from the node's.
func (r *runner) pod(node string, t task.Task) (*corev1.Pod, error) {
	t.Timeout = r.Timeout
	encoded, err := json.Marshal(t)
	meta := kube.Owned(fmt.Sprintf("%s-%.6x", podName, sha256.Sum256([]byte(node))))
	meta.Labels[podLabel] = podName
	return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		NodeName: node, RestartPolicy: corev1.RestartPolicyNever, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		// It reaches the host's programs and systemd, and has no credentials for the API.
		HostNetwork: true, HostPID: true, DNSPolicy: corev1.DNSDefault, AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		// If it is deleted, it needs this long to put the host back.
		TerminationGracePeriodSeconds: new(int64(r.Timeout.Seconds())), ImagePullSecrets: r.pullSecrets,
		Volumes: []corev1.Volume{{Name: "host", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/"}}}},
		Containers: []corev1.Container{{
			Name: "task", Image: r.image, ImagePullPolicy: r.pullPolicy, Args: []string{"task", "--root=/host", strings.ReplaceAll(string(encoded), "$", "$$")},
			VolumeMounts: []corev1.VolumeMount{{Name: "host", MountPath: "/host"}}, TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
			SecurityContext: &corev1.SecurityContext{
				RunAsUser: new(int64(0)), ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
				Capabilities:    &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"SYS_CHROOT", "DAC_OVERRIDE", "KILL"}},
				SELinuxOptions:  &corev1.SELinuxOptions{Type: "spc_t"},
				AppArmorProfile: &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined},
			},
		}},
	}}, err
}

// run does a task on a node, and removes its Pod. An error means that the host was not touched, or that nothing is known of it.
func (r *runner) run(ctx context.Context, node string, t task.Task) (task.Result, error) {
	pod, err := r.pod(node, t)
	if err != nil {
		return task.Result{}, err
	}
	tries, uncertain := 0, false
	if err := r.persist(ctx, r.Timeout, func() error {
		_, err := r.Client.CoreV1().Pods(r.namespace).Create(ctx, pod, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			if err := r.avoidMirror(ctx, pod); err != nil {
				return err
			}
		}
		switch tries++; {
		case apierrors.IsAlreadyExists(err) && uncertain:
			return nil // an earlier try landed
		case apierrors.IsAlreadyExists(err):
			return final{fmt.Errorf("another command is changing that node: %w", err)}
		case apierrors.IsForbidden(err) && tries > 10: // an API server that has just started refuses for a moment
			return final{err}
		}
		uncertain = uncertain || !apierrors.IsForbidden(err)
		return err
	}); err != nil {
		return task.Result{}, fmt.Errorf("making a Pod on %s: %w", node, err)
	}
	return r.finish(ctx, r.namespace, pod.Name, node)
}

// avoidMirror returns nil if the Pod that has pod's name is a task's. Any worker can work that name out and file a mirror Pod
// under it, to keep a host from being changed or to answer in its place. pod then gets a name that nobody can foresee.
func (r *runner) avoidMirror(ctx context.Context, pod *corev1.Pod) error {
	other, err := r.Client.CoreV1().Pods(r.namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	if err == nil && !kube.IsMirror(other) {
		return nil
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	pod.Name = podName + "-" + strings.ToLower(rand.Text())
	return errors.New("another Pod has taken its name")
}

// finish waits for a Pod's result. It comes in the Pod's status, since `logs` may not work.
func (r *Rollout) finish(ctx context.Context, namespace, name, node string) (result task.Result, _ error) {
	pods, began := r.Client.CoreV1().Pods(namespace), time.Now()
	var failure error
	err := r.persist(ctx, startTimeout+4*r.Timeout, func() error {
		pod, err := pods.Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || (err == nil && kube.IsMirror(pod)) {
			return final{errors.New("someone deleted it")}
		} else if err != nil {
			return err
		}
		var said string
		for _, status := range pod.Status.ContainerStatuses {
			if ended := status.State.Terminated; ended != nil {
				said = cmp.Or(ended.Message, ended.Reason)
			}
		}
		switch stuck := fleet.Stuck(pod); {
		case json.Unmarshal([]byte(said), &result) == nil && result.Outcome != "":
		case said != "":
			failure = fmt.Errorf("it ended with no result: %s", strings.TrimSpace(said))
		case strings.HasPrefix(stuck, "ImagePullBackOff"):
			failure = fmt.Errorf("it cannot start: %s. Let that host pull %s, or load the image there, and run this again", stuck, pod.Spec.Containers[0].Image)
		case stuck != "" && !strings.HasPrefix(stuck, "ErrImagePull"): // that one is tried again
			failure = fmt.Errorf("it cannot start: %s", stuck)
		case fleet.Ended(pod) && len(pod.Status.ContainerStatuses) == 0:
			result = task.Result{Outcome: task.ByHand, Message: "its kubelet would not run the Pod: " + pod.Status.Reason + " " + pod.Status.Message}
		case fleet.Ended(pod) || (!pod.CreationTimestamp.IsZero() && time.Since(pod.CreationTimestamp.Time) > startTimeout+3*r.Timeout):
			failure = fmt.Errorf("it gave no result, so look at that host: %s %s", pod.Status.Phase, pod.Status.Message)
		default:
			return fmt.Errorf("it is still %s after %s", pod.Status.Phase, time.Since(began).Round(time.Second))
		}
		return nil
	})
	if err == nil {
		// A dead kubelet would never confirm the deletion, and the Pod would hold up every later command.
		err = r.persist(ctx, r.Timeout, func() error {
			return kube.UnlessGone(pods.Delete(ctx, name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
		})
	}
	if err = cmp.Or(failure, err); err != nil {
		return result, fmt.Errorf("the Pod %s/%s on %s: %w", namespace, name, node, err)
	}
	return result, nil
}

// Settle waits for the Pods of a command that was interrupted, and for an API server that one of them is restarting.
func (r *Rollout) Settle(ctx context.Context) error {
	var pods *corev1.PodList
	waited := false
	if err := r.persist(ctx, r.Timeout, func() (err error) {
		servers, _ := r.readWorkload(ctx) // if the API server is away, the list fails too
		pods, err = r.Client.CoreV1().Pods(servers.taskNamespace).List(ctx, metav1.ListOptions{LabelSelector: podLabel + "=" + podName})
		if (apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err)) && !waited {
			return final{err}
		} else if err != nil && !waited {
			waited = true
			r.Progress.Notef("Waiting for the API server: %v", err)
		}
		return err
	}); err != nil {
		return err
	}
	for _, pod := range pods.Items {
		if kube.IsMirror(&pod) {
			continue
		}
		r.Progress.Notef("Waiting for an earlier command's Pod on %s.", pod.Spec.NodeName)
		// Whatever came of it, the new plan starts from what is there.
		result, err := r.finish(ctx, pod.Namespace, pod.Name, pod.Spec.NodeName)
		if err != nil {
			r.Progress.Notef("%v", err)
		} else {
			r.Progress.Notef("%s: %s %s", pod.Spec.NodeName, result.Outcome, result.Message)
		}
	}
	return ctx.Err()
}

// A job is a task for one node.
type job struct {
	node string
	task task.Task
}

// runAll changes one host, and then batches of at most size. It stops after a batch in which a change did not work.
func (r *runner) runAll(ctx context.Context, plan *Plan, jobs []job, size int) error {
	left, proven := len(plan.Left), false
	for done := 0; done < len(jobs); {
		batch := jobs[done:min(len(jobs), done+size)]
		if !proven {
			batch = batch[:1]
		}
		r.Progress.Bar(done, len(jobs), "hosts")
		results, failures := make([]task.Result, len(batch)), make([]error, len(batch))
		var running sync.WaitGroup
		for i, j := range batch {
			running.Go(func() { results[i], failures[i] = r.run(ctx, j.node, j.task) })
		}
		running.Wait()
		for i, j := range batch {
			switch result := results[i]; {
			case failures[i] != nil:
			case result.Outcome == task.Changed || result.Outcome == task.Unchanged:
				proven = proven || result.Outcome == task.Changed || j.task.Kind == task.MoveSetting
				detail := strings.TrimPrefix(result.Message, string(result.Outcome)+" ")
				r.Progress.Notef("  %s", strings.TrimSuffix(fmt.Sprintf("%s: %s: %s", j.node, result.Outcome, detail), ": "))
			case result.Outcome == task.ByHand:
				plan.leave("%s, which was not changed: %s", j.node, result.Message)
			case result.Outcome == task.Undone:
				failures[i] = fmt.Errorf("%s was put back as it was, and the rollout stopped: %s%s", j.node, result.Message, r.refusalOf(ctx, j))
			default:
				failures[i] = fmt.Errorf("%s needs your help, and the rollout stopped: %s", j.node, result.Message)
			}
		}
		if err := errors.Join(failures...); err != nil {
			return err
		}
		done += len(batch)
	}
	if len(plan.Left) > left {
		return errLeft
	}
	return nil
}
