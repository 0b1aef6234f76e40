package rollout

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	authorizationv1 "k8s.io/api/authorization/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/host/task"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const lost = "a-worker"

// An eviction is a stage with a node to expel, a server, and an API server that treats that node as Kubernetes does.
type eviction struct {
	*stage
	pb.AdminServiceClient
	order    Expulsion
	asNode   *fake.Clientset
	recorded []string
	known    *pb.DescribeNodeResponse
}

func podWithSecret(name, node string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}, Spec: corev1.PodSpec{NodeName: node, ServiceAccountName: name}}
	pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: name + "-key"}}
	return pod
}

// evicting runs a test in which no wait takes time.
func evicting(t *testing.T, test func(*eviction)) {
	synctest.Test(t, func(t *testing.T) {
		v := &eviction{asNode: fake.NewSimpleClientset(), known: &pb.DescribeNodeResponse{Node: &pb.KnownNode{}}}
		v.stage = newStage(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}},
			podWithSecret("web", lost), podWithSecret("other", "cp1"), apiServerOn("cp1"), apiServerOn("cp2"))
		v.Server = func(context.Context) (pb.AdminServiceClient, error) { return v, nil }
		v.order = Expulsion{Node: lost, Impersonating: v.asNode, Logs: func(pb.AdminServiceClient) (history.Logs, error) { return nil, nil }}
		v.asNode.PrependReactor("create", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
			if action.GetResource().Group == authorizationv1.GroupName {
				return true, action.(k8stesting.CreateAction).GetObject(), nil
			}
			if !testpki.Must(ban.Bound(t.Context(), v.api, v.order.Node)) {
				return true, nil, nil
			}
			return true, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New(ban.ObjectName(v.order.Node)))
		})
		v.startAPIServer("cp1")
		v.startAPIServer("cp2")
		test(v)
	})
}

// startAPIServer gives a host's kube-apiserver a new container.
func (v *eviction) startAPIServer(host string) {
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: host, Labels: map[string]string{"apiserver.kubernetes.io/identity": "kube-apiserver"}},
		Spec:       coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())},
	}
	_ = v.api.Tracker().Add(lease) // only the first start adds it
	pod := apiServerOn(host)
	pod.Status.ContainerStatuses[0].ContainerID = rand.Text()
	expect.OK(v.t, v.api.Tracker().Update(corev1.SchemeGroupVersion.WithResource("pods"), pod, pod.Namespace))
}

// restartOnTasks is answerTasks for hosts that do restart.
func (v *eviction) restartOnTasks() *[]task.Task {
	ran := v.answerTasks(task.Changed)
	v.api.PrependReactor("create", "pods", func(action k8stesting.Action) (bool, runtime.Object, error) {
		v.startAPIServer(action.(k8stesting.CreateAction).GetObject().(*corev1.Pod).Spec.NodeName)
		return false, nil, nil
	})
	return ran
}

func (v *eviction) ExpelNode(_ context.Context, request *pb.ExpelNodeRequest, _ ...grpc.CallOption) (*pb.ExpelNodeResponse, error) {
	v.known.Denied = []*pb.NodeOrder{{Node: request.GetNode()}}
	for _, exposure := range request.GetExposed() {
		v.recorded = append(v.recorded, exposure.GetName())
	}
	return &pb.ExpelNodeResponse{Plan: &pb.Plan{Revision: 7}}, nil
}

func (v *eviction) DescribeNode(context.Context, *pb.DescribeNodeRequest, ...grpc.CallOption) (*pb.DescribeNodeResponse, error) {
	return v.known, nil
}

func (v *eviction) plan() *Plan { return testpki.Must(v.PlanExpulsion(v.t.Context(), v.order)) }

// expel returns what the operator sees at the end.
func (v *eviction) expel(left int) string {
	v.t.Helper()
	plan := v.plan()
	expect.OK(v.t, v.Run(v.t.Context(), plan))
	return v.shown(plan, left)
}

func (v *eviction) answerAsNode(resource string, answer runtime.Object, err error) {
	v.asNode.PrependReactor("create", resource, func(k8stesting.Action) (bool, runtime.Object, error) { return true, answer, err })
}

func (v *eviction) wantGone() {
	v.t.Helper()
	expect.OK(v.t, ban.CheckGone(v.t.Context(), v.api, v.order.Node))
}

func TestAnExpulsionKeepsItsListForASecondRun(t *testing.T) {
	evicting(t, func(v *eviction) {
		expect.OK(v.t, expect.Contains(v.expel(0), "Done: Check", "shop/web-key", "Do not replace a Secret"))
		v.wantGone()
		expect.Equal(v.t, v.recorded, []string{signedByKubernetes, "shop/web", "shop/web-key"})
		expect.Equal(v.t, len(testpki.Must(ban.PodsOn(v.t.Context(), v.api, "cp1"))), 2)

		v.order.RestartVerifiers = true
		ran := v.restartOnTasks()
		expect.OK(v.t, expect.Contains(v.expel(0), "shop/web-key", "Its watches have ended"))
		expect.Equal(v.t, len(*ran), 2)

		// A new Pod lets the node open a new watch.
		v.order.RestartVerifiers = false
		expect.OK(v.t, v.api.Tracker().Add(podWithSecret("pinned", lost)))
		expect.OK(v.t, expect.Contains(v.expel(0), "shop/pinned-key", "Do not replace a Secret"))
	})
}

func TestAnExpulsionTakesOnlyANodeThatItKnows(t *testing.T) {
	evicting(t, func(v *eviction) {
		for node, want := range map[string]string{"a-wroker": "no Node, Pod or", `a" || true || "`: "not a node's name", "cp1": "is not enough"} {
			v.order.Node = node
			_, err := v.PlanExpulsion(v.t.Context(), v.order)
			expect.Error(v.t, err, want)
		}
		v.order.Node = "cp1"
		v.order.Force = true
		v.order.RestartVerifiers = true
		expect.OK(v.t, expect.Contains(v.shown(v.plan(), 0), "on cp2, through"))
		expect.Equal(v.t, len(testpki.Must(ban.List(v.t.Context(), v.api))), 0)
		v.restartOnTasks()
		expect.OK(v.t, expect.Contains(v.expel(1), "2 kube-apiservers keep a Lease, but they show only 1 Pod"))
		expect.OK(v.t, expect.Contains(v.shown(v.plan(), 0), "it was a control-plane Node", "Do not replace a Secret"))
	})
}

func TestAPodThatArrivesDuringAnExpulsionIsListedToo(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.api.PrependReactor("delete", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) {
			_ = v.api.Tracker().Add(podWithSecret("late", lost)) // only the first try adds it
			return false, nil, nil
		})
		v.expel(0)
		v.wantGone()
		expect.Equal(v.t, slices.Contains(v.recorded, "shop/late-key"), true)
		expect.OK(v.t, expect.Contains(v.shown(v.plan(), 0), "shop/late-key"))
	})
}

func TestFinalizersDoNotKeepAnExpelledNodeIn(t *testing.T) {
	evicting(t, func(v *eviction) {
		patched := map[string]bool{}
		v.api.PrependReactor("patch", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
			patched[action.GetResource().Resource] = true
			return false, nil, nil
		})
		v.api.PrependReactor("delete", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
			return !patched[action.GetResource().Resource], nil, nil
		})
		v.expel(0)
		v.wantGone()
		for _, action := range v.api.Actions() {
			if action.Matches("delete", "pods") && action.(k8stesting.DeleteAction).GetDeleteOptions().Preconditions == nil {
				v.t.Error("a Pod was deleted by its name alone")
			}
		}
	})
}

func TestAnExpulsionGoesOnWithNoServer(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.Server = func(context.Context) (pb.AdminServiceClient, error) { return nil, errors.New("all are down") }
		expect.OK(v.t, expect.Contains(v.expel(2), "Not finished: Check", "run this again once they answer", "may lack some certificates"))
		v.wantGone()
	})
}

func TestAnExpulsionIsNotDoneUnlessTheNodeIsSeenToBeOut(t *testing.T) {
	forbidden := apierrors.NewForbidden(corev1.Resource("users"), "", errors.New("cannot impersonate"))
	rules := &authorizationv1.SelfSubjectRulesReview{}
	rules.Status.ResourceRules = []authorizationv1.ResourceRule{{APIGroups: []string{""}, Resources: []string{"secrets"}, Verbs: []string{"watch"}}}
	allowed := &authorizationv1.SelfSubjectAccessReview{Status: authorizationv1.SubjectAccessReviewStatus{Allowed: true}}
	for want, fault := range map[string]func(*eviction){
		"let a-worker register":                  func(v *eviction) { v.answerAsNode("nodes", nil, nil) },
		"let a-worker renew":                     func(v *eviction) { v.answerAsNode("certificatesigningrequests", nil, nil) },
		"cannot impersonate":                     func(v *eviction) { v.answerAsNode("nodes", nil, forbidden) },
		"lets it read Secrets in shop":           func(v *eviction) { v.answerAsNode("selfsubjectrulesreviews", rules, nil) },
		"still have the serviceAccount shop/web": func(v *eviction) { v.answerAsNode("selfsubjectaccessreviews", allowed, nil) },
		"the Pod shop/web is bound": func(v *eviction) {
			v.api.PrependReactor("delete", "pods", func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, forbidden })
		},
	} {
		evicting(t, func(v *eviction) {
			fault(v)
			v.order.RestartVerifiers = true
			ran := v.answerTasks(task.Changed)
			plan := v.plan()
			expect.OK(v.t, v.Run(v.t.Context(), plan))
			expect.OK(v.t, expect.Contains(fmt.Sprint(plan.Left), want, "was not seen to be out", "was not restarted"))
			expect.Equal(v.t, len(*ran), 0)
		})
	}
}

func TestAnExpulsionIsNotDoneWhileAReplicaMayServeTheNode(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.known.Node.HeldAddresses = []string{"192.0.2.1"}
		expect.OK(v.t, expect.Contains(v.expel(1), "still holds 192.0.2.1"))
		v.known.Node.HeldAddresses = nil
		v.Timeout /= 10 // the replica's report must not lapse
		v.report(replica.Status{Name: "cp2", Revision: 6})
		expect.OK(v.t, expect.Contains(v.expel(1), "the replica cp2 has yet to read the denial"))
	})
}

func TestWatchesHaveNotEndedWhileAnyAPIServerIsUnrestarted(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.order.RestartVerifiers = true
		v.answerTasks(task.ByHand)
		expect.OK(v.t, expect.Contains(v.expel(2), "Do not replace a Secret"))
		v.answerTasks(task.Changed)
		expect.OK(v.t, v.api.Tracker().Add(kubesim.ControlPlane("cp3")))
		expect.OK(v.t, expect.Contains(v.expel(1), "shows no Pod on cp3", "Do not replace a Secret"))

		// By hand.
		v.order.RestartVerifiers = false
		v.startAPIServer("cp1")
		expect.OK(v.t, expect.Contains(v.expel(0), "Do not replace a Secret"))
		v.startAPIServer("cp2")
		expect.OK(v.t, expect.Contains(v.expel(0), "Its watches have ended"))

		v.answerAsNode("nodes", nil, nil)
		expect.OK(v.t, expect.Contains(v.expel(2), "Do not replace a Secret"))
		expect.Equal(v.t, testpki.Must(ban.Get(v.t.Context(), v.api, lost)).WatchesEnded, false)
	})
}

func TestABanThatWasNotBoundCountsFromNow(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.order.RestartVerifiers = true
		v.restartOnTasks()
		v.expel(0)
		before := testpki.Must(ban.Get(v.t.Context(), v.api, lost))
		expect.OK(v.t, v.api.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(v.t.Context(), ban.ObjectName(lost), metav1.DeleteOptions{}))
		time.Sleep(time.Hour)
		plan := v.plan()
		time.Sleep(time.Hour)
		expect.OK(v.t, plan.Steps[0].run(v.t.Context()))
		after := plan.Ban
		expect.Equal(v.t, []bool{before.WatchesEnded, after.WatchesEnded}, []bool{true, false})
		expect.Equal(v.t, after.Exposed[0].Until.Sub(before.Exposed[0].Until) >= 2*time.Hour, true)
	})
}

func TestABanThatWasDeletedCanBePutBack(t *testing.T) {
	evicting(t, func(v *eviction) {
		v.expel(0)
		expect.OK(v.t, ban.Lift(v.t.Context(), v.api, lost))
		v.expel(0)
		expect.Equal(v.t, testpki.Must(ban.Bound(v.t.Context(), v.api, lost)), true)
	})
}

func TestANewContainerIsNoRestartIfItIsOldOrAWorkersWord(t *testing.T) {
	show := func(v *eviction, edit func(*corev1.Pod)) {
		for _, host := range []string{"cp1", "cp2"} {
			pod := apiServerOn(host)
			pod.Status.ContainerStatuses[0].ContainerID = rand.Text()
			edit(pod)
			expect.OK(v.t, v.api.Tracker().Update(corev1.SchemeGroupVersion.WithResource("pods"), pod, pod.Namespace))
		}
	}
	for _, edit := range []func(*corev1.Pod){
		func(pod *corev1.Pod) {
			pod.Status.ContainerStatuses[0].State.Running.StartedAt.Time = time.Now().Add(-time.Minute)
		},
		func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"kube-apiserver"} },
	} {
		evicting(t, func(v *eviction) {
			show(v, edit)
			v.expel(0)
			show(v, edit)
			expect.OK(v.t, expect.Contains(v.expel(0), "Do not replace a Secret"))
		})
	}
}

func TestAServerOnAnExpelledNodeIsNotTheLastWord(t *testing.T) {
	evicting(t, func(v *eviction) {
		server := podWithSecret("kubelet-ca", lost)
		server.Namespace = v.Namespace
		expect.OK(v.t, v.api.Tracker().Add(server))
		expect.OK(v.t, expect.Contains(v.expel(1), "a second run"))
		expect.OK(v.t, expect.Contains(v.expel(0), "it hosted a kubelet-ca server"))
	})
}

func TestOnlyItsOwnCertificateIsListedForWhatANodeServes(t *testing.T) {
	evicting(t, func(v *eviction) {
		listed := func(issuer testpki.Pair, node string) bool {
			leaf := issuer.Leaf(func(cert *x509.Certificate) { cert.Subject.CommonName = "system:node:" + node }).Cert
			v.known.TrustBundle = &pb.TrustBundle{Certificates: [][]byte{v.ca.Cert.Raw}}
			v.known.Served = &pb.Served{Chain: [][]byte{leaf.Raw}}
			return expect.Contains(v.shown(v.plan(), 0), "serving "+leaf.SerialNumber.Text(16)) == nil
		}
		expect.Equal(v.t, []bool{listed(v.ca, lost), listed(v.ca, "cp1"), listed(testpki.CA("own"), lost)}, []bool{true, false, false})
	})
}

// An auditLog is a server whose log has these lines, whatever is asked for.
type auditLog struct {
	pb.AdminServiceClient
	grpc.ClientStream
	lines [][]byte
}

func (l *auditLog) ListAuditLogs(context.Context, *pb.ListAuditLogsRequest, ...grpc.CallOption) (*pb.ListAuditLogsResponse, error) {
	return &pb.ListAuditLogsResponse{Replica: "cp1", Logs: []*pb.AuditLog{{Replica: "cp1"}}}, nil
}

func (l *auditLog) ReadAudit(context.Context, *pb.ReadAuditRequest, ...grpc.CallOption) (grpc.ServerStreamingClient[pb.ReadAuditResponse], error) {
	return l, nil
}

func (l *auditLog) Recv() (*pb.ReadAuditResponse, error) {
	if l.lines == nil {
		return nil, io.EOF
	}
	batch := &pb.ReadAuditResponse{Lines: l.lines}
	l.lines = nil
	return batch, nil
}

func TestAnotherNodesRecordIsNotListedForAnExpelledOne(t *testing.T) {
	evicting(t, func(v *eviction) {
		issued := func(node, serial string) []byte {
			return testpki.Must(json.Marshal(audit.Record{Node: node, Certificate: &audit.Certificate{Serial: serial, NotAfter: time.Now().Add(time.Hour)}}))
		}
		v.order.Logs = func(pb.AdminServiceClient) (history.Logs, error) {
			return history.Find(v.t.Context(), &auditLog{lines: [][]byte{issued(lost, "aa11"), issued("cp1", "bb22")}}, nil, "")
		}
		shown := v.shown(v.plan(), 0)
		expect.OK(v.t, expect.Contains(shown, "serving aa11"))
		expect.Equal(v.t, strings.Contains(shown, "bb22"), false)
	})
}
