package server_test

import (
	"errors"
	"net/netip"
	"testing"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	podNameKey, podUIDKey = "authentication.kubernetes.io/pod-name", "authentication.kubernetes.io/pod-uid"
	virtualPodIP          = "100.64.0.5"
)

func newVirtualCluster(t *testing.T) *cluster {
	t.Helper()
	c := newCluster(t)
	c.Config.CSR.DenyAfter = 0
	c.Config.CSR.VirtualKubelets = []policy.VirtualKubelet{{
		ServiceAccount: policy.ObjectName{Namespace: "vk", Name: "vk"}, NodeNames: []string{"virtual"}, HostIP: true,
		PodCIDRs: []netip.Prefix{netip.MustParsePrefix("100.64.0.0/16")},
	}}
	return c
}

// virtualCSR adds a live pod, and returns the approved request that its token made for ip.
func (c *cluster) virtualCSR(name, ip string, spec corev1.PodSpec, edits ...func(*signingRequest)) *signingRequest {
	spec.ServiceAccountName = "vk"
	expect.OK(c.t, c.api.Tracker().Add(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "vk", Name: name, UID: "uid"}, Spec: spec, Status: corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: virtualPodIP}}},
	}))
	request := approvedCSR(name, "system:serviceaccount:vk:vk", testpki.Key(), "virtual", ip)
	request.Spec.Extra = map[string]certsv1.ExtraValue{podNameKey: {name}, podUIDKey: {"uid"}}
	for _, edit := range edits {
		edit(request)
	}
	return request
}

func TestAVirtualKubeletsTokenMustBeBoundToOnePod(t *testing.T) {
	t.Parallel()
	c := newVirtualCluster(t)
	c.api.PrependReactor("get", "pods", func(action k8stesting.Action) (bool, runtime.Object, error) {
		return action.(k8stesting.GetAction).GetName() == "unreadable", nil, errors.New("etcd is down")
	})
	with := func(name, key string, values ...string) *signingRequest {
		return c.virtualCSR(name, virtualPodIP, corev1.PodSpec{}, func(r *signingRequest) { r.Spec.Extra[key] = values })
	}
	c.runOn(with("bound", podUIDKey, "uid"), with("no-name", podNameKey), with("two-uids", podUIDKey, "uid", "other"),
		with("gone", podNameKey, "absent"), with("unreadable", podUIDKey, "uid"))
	const notLive = "Approved, Failed POD_NOT_LIVE"
	c.wantStates(map[string]string{"bound": "certificate, Approved", "no-name": notLive, "two-uids": notLive, "gone": notLive, "unreadable": "untouched"})
}

func TestAVirtualKubeletCannotTakeANameThatEC2MayGive(t *testing.T) {
	t.Parallel()
	c := newVirtualCluster(t)
	c.Config.CSR.VirtualKubelets[0].NodeNames = []string{"*"}
	named := func(node string) *signingRequest {
		return c.virtualCSR(node, virtualPodIP, corev1.PodSpec{}, func(r *signingRequest) {
			r.Spec.Request = approvedCSR(node, "", testpki.Key(), node, virtualPodIP).Spec.Request
		})
	}
	c.runOn(named("virtual"), named("ip-10-9-9-9"))
	c.wantStates(map[string]string{"virtual": "certificate, Approved", "ip-10-9-9-9": "Approved, Failed NAME_RESERVED"})
}

func TestAVirtualKubeletGetsTheAddressOfAKnownWorkerOnly(t *testing.T) {
	t.Parallel()
	c := newVirtualCluster(t)
	worker, unknown, stranger := c.Launch(), c.Launch(), c.Launch(func(in *awssim.Instance) { in.Tags = nil })
	for _, node := range []testbed.Member{worker, stranger} {
		expect.OK(t, c.api.Tracker().Add(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.PrivateDNSName}}))
	}
	on := func(name string, host testbed.Member) *signingRequest {
		return c.virtualCSR(name, host.IP().String(), corev1.PodSpec{NodeName: host.PrivateDNSName, HostNetwork: true})
	}
	noHostPort := corev1.PodSpec{NodeName: worker.PrivateDNSName, Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{ContainerPort: 10250}}}}}
	c.runOn(on("worker", worker), on("no-node", unknown), on("another-cluster", stranger), c.virtualCSR("no-host-port", worker.IP().String(), noHostPort))
	c.wantStates(map[string]string{
		"worker": "certificate, Approved", "no-node": "Approved, Failed NAME_RESERVED",
		"another-cluster": "Approved, Failed INSTANCE_NOT_IN_CLUSTER", "no-host-port": "Approved, Failed SAN_NOT_BACKED",
	})
}

// Until then the server cannot tell that a name or an address is a real node's.
func TestAVirtualKubeletWaitsUntilTheNodesAreListed(t *testing.T) {
	t.Parallel()
	c := newVirtualCluster(t)
	c.api.PrependReactor("list", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("timed out") })
	c.runOn(c.virtualCSR("early", virtualPodIP, corev1.PodSpec{}))
	c.wantStates(map[string]string{"early": "untouched"})
}
