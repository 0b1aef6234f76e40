package rollout

import (
	"crypto/x509"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/kubeadm"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	clusterCA, clusterKey = kubesim.PKI + "/ca.crt", kubesim.PKI + "/ca.key"
	hostBundleDir         = "/var/lib/kubelet-ca/bundle"
	verifying             = "--kubelet-certificate-authority=" + clusterCA
	restricted            = "--enable-admission-plugins=NodeRestriction"
)

// A stage is a cluster with the control-plane Nodes cp1 and cp2, and a worker.
type stage struct {
	*Rollout
	t   *testing.T
	api kubesim.API
	ca  testpki.Pair
}

func newStage(t *testing.T, objects ...runtime.Object) *stage {
	s := &stage{t: t, api: kubesim.New(&serverconfig.Environment{}), ca: testpki.CA("kubernetes")}
	s.Rollout = &Rollout{
		Image: "agent", Timeout: time.Minute, Progress: term.NewProgress(io.Discard),
		Cluster: &doctor.Cluster{Client: s.api, Dynamic: s.api.Dynamic, Namespace: "kube-system"},
	}
	for _, object := range append(objects, kubesim.ControlPlane("cp1"), kubesim.ControlPlane("cp2"), kubesim.Worker("a-worker")) {
		expect.OK(t, s.api.Tracker().Add(object))
	}
	expect.OK(t, s.api.AcceptClients(s.ca.CertPEM()))
	return s
}

func kubeadmConfigWith(more string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: kubeadm.ClusterConfigMap},
		Data:       map[string]string{kubeadm.ClusterKey: "apiVersion: kubeadm.k8s.io/v1beta4\n" + more},
	}
}

func apiServerOn(node string, flags ...string) *corev1.Pod {
	return kubesim.Mirror(node, "kube-apiserver", append(flags, restricted, "--client-ca-file="+clusterCA)...)
}

func managerOn(node, cert, key string) *corev1.Pod {
	return kubesim.Mirror(node, "kube-controller-manager", "--cluster-signing-cert-file="+cert, "--cluster-signing-key-file="+key)
}

func closedManagerOn(node string) *corev1.Pod {
	var flags []string
	for _, flag := range signerFlags(true, clusterCA, clusterKey) {
		flags = append(flags, flag.String())
	}
	return kubesim.Mirror(node, "kube-controller-manager", flags...)
}

func (s *stage) report(status replica.Status) {
	expect.OK(s.t, replica.Leases{Client: s.api, Namespace: "kube-system"}.Report(s.t.Context(), &status, time.Now()))
}

// enable returns the control plane's part of enable's plan.
func (s *stage) enable() (*Plan, error) {
	plan := testpki.Must(s.startPlan(s.t.Context()))
	if err := s.planAPIServersOn(s.t.Context(), plan, []*x509.Certificate{s.ca.Cert}); err != nil {
		return nil, err
	}
	return plan, s.planSigners(s.t.Context(), plan, true)
}

// shown returns a plan as the operator sees it, once it has checked how many things are left.
func (s *stage) shown(plan *Plan, left int) string {
	s.t.Helper()
	var out strings.Builder
	expect.OK(s.t, (&term.Output{Format: term.Table}).Write(&out, plan))
	if len(plan.Left) != left {
		s.t.Errorf("want %d left:\n%s", left, &out)
	}
	return out.String()
}

// answerTasks has every task's Pod end at once, and returns the list to which each task is added.
func (s *stage) answerTasks(outcome task.Outcome) *[]task.Task {
	var ran []task.Task
	s.api.PrependReactor("create", "pods", func(action k8stesting.Action) (bool, runtime.Object, error) {
		pod := action.(k8stesting.CreateAction).GetObject().(*corev1.Pod).DeepCopy()
		pod.Status = endedWith(outcome)
		if err := s.api.Tracker().Create(action.GetResource(), pod, action.GetNamespace()); err != nil {
			return true, nil, err
		}
		ran = append(ran, testpki.Must(task.Parse(pod.Spec.Containers[0].Args[2])))
		return true, pod, nil
	})
	return &ran
}

func endedWith(outcome task.Outcome) corev1.PodStatus {
	said := testpki.Must(json.Marshal(task.Result{Outcome: outcome}))
	return corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Message: string(said)}}}}}
}

func TestByDefaultEnableClosesTheControlPlaneAndShowsEveryValue(t *testing.T) {
	s := newStage(t, kubeadmConfigWith(""), apiServerOn("cp1"), managerOn("cp1", clusterCA, clusterKey), closedManagerOn("cp2"),
		apiServerOn("a-worker", "--kubelet-certificate-authority=/etc/ssl/etcd.crt"), managerOn("a-worker", "/etcd/ca.crt", "/etcd/ca.key"))
	shown := s.shown(testpki.Must(s.enable()), 0)
	expect.OK(t, expect.Contains(shown, "on cp1, through Pods of agent",
		"/etc/kubernetes/manifests/kube-apiserver.yaml: --kubelet-certificate-authority="+clusterCA, "apiServer.extraArgs: --kubelet-certificate-authority="+clusterCA))
	for _, flag := range signerFlags(true, clusterCA, clusterKey) {
		expect.OK(t, expect.Contains(shown, "kube-controller-manager.yaml: "+flag.String()+"\n", "controllerManager.extraArgs: "+flag.String()+"\n"))
	}
	if strings.Contains(shown, "etcd") || strings.Contains(shown, "a-worker") || strings.Contains(shown, "Still open") {
		t.Errorf("the plan has a worker's word, or leaves something open:\n%s", shown)
	}

	s.APIServer, s.ControllerManager = Never, Never
	plan := testpki.Must(s.enable())
	expect.Equal(t, len(plan.Steps), 0)
	expect.OK(t, expect.Contains(s.shown(plan, 0), "Still open: kube-apiserver", "--api-server=false", "Still open: kube-controller-manager", "--controller-manager=false"))
}

func TestEnableStopsWhereControlPlaneHostsDisagree(t *testing.T) {
	ownCA := managerOn("cp2", clusterCA, clusterKey)
	ownCA.Spec.Containers[0].Args = []string{"--cluster-signing-kubelet-client-cert-file=/own.crt"}
	for value, other := range map[string]*corev1.Pod{
		"/other.crt": apiServerOn("cp2", "--kubelet-certificate-authority=/other.crt"),
		"/other.key": managerOn("cp2", clusterCA, "/other.key"),
		"no one CA":  ownCA,
	} {
		_, err := newStage(t, apiServerOn("cp1"), managerOn("cp1", clusterCA, clusterKey), other).enable()
		expect.Error(t, err, "hosts disagree", "-cp1", "-cp2", value)
	}
}

func TestWhatCannotBeClosedFailsOnlyIfItWasAskedFor(t *testing.T) {
	notStatic := managerOn("cp1", clusterCA, clusterKey)
	notStatic.Annotations = nil
	for why, tc := range map[string]struct {
		pod     *corev1.Pod
		csrMode serverconfig.CSRMode
	}{
		"has no Pod on a Node with the control-plane label": {managerOn("a-worker", clusterCA, clusterKey), serverconfig.Enforce},
		"is not a static Pod":                               {notStatic, serverconfig.Enforce},
		"csr.mode is observe":                               {managerOn("cp1", clusterCA, clusterKey), serverconfig.Observe},
	} {
		s := newStage(t, apiServerOn("cp1"), tc.pod)
		s.report(replica.Status{Name: "cp1", CSRMode: string(tc.csrMode)})
		plan := testpki.Must(s.enable())
		expect.Equal(t, len(plan.Steps), 1)
		expect.OK(t, expect.Contains(s.shown(plan, 0), "1. Give kube-apiserver", "Still open: ", why))
		s.ControllerManager = Always
		expect.OK(t, expect.Contains(s.shown(testpki.Must(s.enable()), 1), "Left: ", why))
	}
}

func TestWithoutNodeRestrictionNoHostIsBelieved(t *testing.T) {
	s := newStage(t, kubesim.Mirror("cp1", "kube-apiserver", "--client-ca-file="+clusterCA), managerOn("cp1", clusterCA, clusterKey))
	plan := testpki.Must(s.enable())
	expect.Equal(t, len(plan.Steps), 0)
	expect.OK(t, expect.Contains(s.shown(plan, 2), "NodeRestriction is off"))
}

func TestKubeAPIServerIsToTrustOnlyWhatTheBundleHas(t *testing.T) {
	withBundle := apiServerOn("cp1", "--kubelet-certificate-authority="+clusterCA)
	spec := &withBundle.Spec
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "bundle", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: hostBundleDir}}})
	spec.Containers[0].VolumeMounts = append(spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "bundle", MountPath: hostBundleDir})
	const volumes = "apiServer: {extraVolumes: [{hostPath: " + hostBundleDir + ", mountPath: " + hostBundleDir + "}]}"
	const open = `Still open: kube-apiserver, since its --client-ca-file has the CA "users"`
	for name, tc := range map[string]struct {
		pod                 *corev1.Pod
		stored, given, want string
	}{
		"with no flag":                   {apiServerOn("cp1"), volumes, "", open},
		"with the flag already":          {apiServerOn("cp1", "--kubelet-certificate-authority="+clusterCA), "", "", open},
		"with the bundle mounted":        {withBundle, volumes, "", "1. Give kube-apiserver --kubelet-certificate-authority=" + hostBundleDir + "/ca.crt"},
		"but not on new hosts":           {withBundle, "", "", open},
		"with the operator's own choice": {apiServerOn("cp1"), "", clusterCA, "1. Give kube-apiserver --kubelet-certificate-authority=" + clusterCA},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t, tc.pod, kubeadmConfigWith(tc.stored))
			s.APIServerCA = tc.given
			s.report(replica.Status{Name: "cp1", BundleFile: hostBundleDir + "/ca.crt"})
			expect.OK(t, s.api.AcceptClients(append(s.ca.CertPEM(), testpki.CA("users").CertPEM()...)))
			plan := testpki.Must(s.enable())
			expect.OK(t, expect.Contains(s.shown(plan, 0), tc.want))
			expect.Equal(t, len(plan.Steps) == 0, tc.want == open)
		})
	}
}

func TestEachHostIsToldTheBundleToCheckItsFileAgainst(t *testing.T) {
	s := newStage(t, apiServerOn("cp1"))
	s.KubeconfigCA = s.ca.CertPEM()
	plan := testpki.Must(s.enable())
	// With no kubelet to reject, the gate is open.
	s.api.PrependReactor("list", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) { return true, &corev1.NodeList{}, nil })
	ran := s.answerTasks(task.Changed)
	expect.OK(t, s.Run(t.Context(), plan))
	expect.Equal(t, (*ran)[0].TrustFile, clusterCA)
	expect.Equal(t, (*ran)[0].Roots, string(s.ca.CertPEM()))
}

func TestDisableMirrorsEnable(t *testing.T) {
	s := newStage(t, apiServerOn("cp1"), managerOn("cp1", clusterCA, clusterKey))
	s.enableAndBecome(apiServerOn("cp1", verifying), closedManagerOn("cp1"))
	shown := s.shown(testpki.Must(s.PlanDisable(t.Context())), 0)
	expect.OK(t, expect.Contains(shown, "1. Let kube-controller-manager sign", "--cluster-signing-key-file="+clusterKey,
		"2. Take --kubelet-certificate-authority="+clusterCA+" off kube-apiserver"))

	s.APIServer, s.ControllerManager = Never, Never
	plan := testpki.Must(s.PlanDisable(t.Context()))
	expect.Equal(t, len(plan.Steps), 0)
	expect.OK(t, expect.Contains(s.shown(plan, 2), "--api-server=false", "every kubelet, until nothing verifies them"))
}

func TestAWorkerCannotAnswerForAnotherHostsTask(t *testing.T) {
	s := newStage(t)
	run := testpki.Must(s.newRunner(t.Context()))
	own := testpki.Must(run.pod("cp1", task.Task{}))
	forged := kubesim.Mirror("a-worker", podName)
	forged.Name = own.Name
	forged.Status = endedWith(task.Changed)
	expect.OK(t, s.api.Tracker().Add(forged))
	s.answerTasks(task.Undone)
	expect.Equal(t, testpki.Must(run.run(t.Context(), "cp1", task.Task{})).Outcome, task.Undone)

	_, err := s.finish(t.Context(), "kube-system", forged.Name, "cp1")
	expect.Error(t, err, "someone deleted it")

	var said strings.Builder
	s.Progress = term.NewProgress(&said)
	expect.OK(t, s.Settle(t.Context()))
	expect.Equal(t, said.String(), "")
}

func TestAPinnedServerNeedsAPinnedAgent(t *testing.T) {
	for _, tc := range []struct {
		server, agent, given string
		refused              bool
	}{
		{"server:v1", "agent:v1", "", false},
		{"server:v1@sha256:1", "agent:v1", "", true},
		{"server:v1@sha256:1", "agent@sha256:2", "", false},
		{"server:v1@sha256:1", "agent:v1", "mine:v1", false},
	} {
		servers := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kubelet-ca", Annotations: map[string]string{imageAnnotation: tc.agent}}}
		servers.Spec.Template.Spec.Containers = []corev1.Container{{Image: tc.server}}
		s := newStage(t, servers)
		s.Image = tc.given
		_, err := s.newRunner(t.Context())
		if (err != nil) != tc.refused {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}
