package model_test

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
)

// A host is an honest machine.
type host struct {
	source        machine.Source
	name, address string
	controlPlane  bool
	// vlanAddress is a second one, which its Machine does not report.
	vlanAddress string

	ready, denied, ended bool

	// An instance runs the agent, which has the kubelet's keys. Its Node's name may have DHCP's domain.
	instance        testbed.Member
	client, serving []client.KeyPair
}

func (h *host) names() []string {
	names := append(h.listed(), machine.FirstLabel(h.name))
	if h.source == machine.AWS {
		return append(names, h.instance.ID, h.instance.PrivateDNSName)
	}
	return names
}

// listed is what its kubelet lists, and asks for.
func (h *host) listed() []string {
	listed := []string{h.name, h.address}
	if h.source == machine.Ranges {
		return append(listed, machine.FirstLabel(h.name), machine.FirstLabel(h.name)+"."+cloudDomain)
	}
	if h.vlanAddress != "" {
		// It is the kubelet's --node-ip, and so comes first. A silent Node would not keep a later one.
		return append([]string{h.vlanAddress}, listed...)
	}
	return listed
}

// orderName is what an operator would call it.
func (h *host) orderName() string { return cmp.Or(h.instance.ID, h.name) }

func (h *host) itself() caller { return caller{who: h.name, own: h} }

func staticHost(i int) *host {
	return &host{source: machine.Static, name: fmt.Sprintf("gpu%d.dc.example", i), address: fmt.Sprint("198.51.100.", 20+i)}
}

// anyHost returns nil if no live machine fits.
func (w *world) anyHost(fits func(*host) bool) *host {
	found := slices.DeleteFunc(slices.Clone(w.hosts), func(h *host) bool { return h.ended || !fits(h) })
	if len(found) == 0 {
		return nil
	}
	return pick(w, found)
}

// lease is DHCP. Its pool is small, so addresses come back, and it knows nothing of what Nodes list.
func (w *world) lease(network string) (address string, found bool) {
	address = fmt.Sprint(network, 100+w.random.IntN(12))
	return address, w.anyHost(func(h *host) bool { return h.address == address }) == nil
}

func (w *world) boot(source machine.Source) {
	h, free := w.newHost(source)
	if !free {
		return
	}
	w.tell("%s boots at %s, in %s", h.name, h.address, source)
	w.hosts = append(w.hosts, h)
	if w.hasAgent(h) {
		if got := w.issue(h.itself(), w.anyReplica(), h); got.cert == nil {
			w.t.Fatalf("%s got no certificate at its first boot: %s", h.name, got)
		}
	}
	w.joinByToken(h)
}

func (w *world) newHost(source machine.Source) (h *host, free bool) {
	switch source {
	case machine.Static:
		h = staticHost(w.random.IntN(staticCount))
		return h, w.anyHost(func(other *host) bool { return other.name == h.name }) == nil
	case machine.ClusterAPI:
		h = &host{source: source, name: w.unique("machine-")}
		if h.address, free = w.lease("198.51.100."); free {
			w.provision(h)
		}
	case machine.AWS:
		h = &host{source: source}
		if h.address, free = w.lease("10.1.0."); free {
			w.launch(h)
		}
	default:
		h = &host{source: source, name: w.unique("rack") + ".dc.example"}
		h.address, free = w.lease("192.0.2.")
	}
	return h, free
}

// provision makes a host's Machine, which may be one of Hetzner's bare-metal ones.
func (w *world) provision(h *host) {
	if w.oneIn(2) {
		w.addMachine(h.name, h.address, "DockerMachine")
		return
	}
	w.addMachine(h.name, h.address+"/24", "HetznerBareMetalMachine")
	h.name = "bm-" + h.name
	h.vlanAddress = fmt.Sprint(vlan, len(w.hosts))
}

func (w *world) launch(h *host) {
	h.instance = w.bed.Launch(func(in *awssim.Instance) {
		addr := netip.MustParseAddr(h.address)
		in.LaunchTime = w.tick().Time
		in.PrivateDNSName = w.bed.AWS.PrivateDNSName(addr)
		in.Interfaces[0].IPv4[0] = addr
	})
	h.name = h.instance.PrivateDNSName
	// An agent's certificate is for the instance's own names, whatever its Node is called.
	if w.hasAgent(h) && w.oneIn(3) {
		h.name = machine.FirstLabel(h.name) + ".dhcp.example"
	}
}

// joinByToken is `kubeadm join`, which will not take the name of a Ready Node.
func (w *world) joinByToken(h *host) {
	if left, err := w.api.CoreV1().Nodes().Get(w.t.Context(), h.name, metav1.GetOptions{}); err == nil && left.Status.Conditions[0].Status == corev1.ConditionTrue {
		w.deleteNode(h.name)
	}
	h.client = []client.KeyPair{w.useToken(h.name)}
	w.report(h, corev1.ConditionFalse)
	w.serve(h)
	w.report(h, corev1.ConditionTrue)
}

func (w *world) report(h *host, ready corev1.ConditionStatus) {
	h.ready = ready == corev1.ConditionTrue
	w.editNode(h.name, func(node *corev1.Node) {
		w.setStatus(node, ready, append(h.listed(), machine.FirstLabel(h.name))...)
		if h.controlPlane {
			node.Labels = map[string]string{"node-role.kubernetes.io/control-plane": ""}
		}
		if h.source == machine.AWS {
			node.Spec.ProviderID = cmp.Or(node.Spec.ProviderID, "aws:///us-west-2a/"+h.instance.ID)
		}
	})
}

func (w *world) goNotReady() {
	if h := w.anyHost(func(h *host) bool { return h.ready }); h != nil {
		w.tell("%s goes NotReady", h.name)
		w.report(h, corev1.ConditionUnknown)
	}
}

// comeBack is a reboot or, for an instance, a stop and start.
func (w *world) comeBack() {
	h := w.anyHost(func(h *host) bool { return !h.ready })
	if h == nil {
		return
	}
	w.tell("%s comes back", h.name)
	if h.source == machine.AWS {
		w.bed.AWS.Update(h.instance.ID, func(in *awssim.Instance) { in.LaunchTime = w.tick().Time })
	}
	w.report(h, corev1.ConditionTrue)
	w.serve(h)
}

func (w *world) changeAddress() {
	h := w.anyHost(func(h *host) bool { return h.source == machine.Ranges && !h.controlPlane && !h.denied })
	address, free := w.lease("192.0.2.")
	if h == nil || !free {
		return
	}
	w.tell("%s moves from %s to %s", h.name, h.address, address)
	h.address = address
	w.report(h, corev1.ConditionTrue)
	w.serve(h)
}

// end may leave the Node behind, even as Ready.
func (w *world) end() {
	h := w.anyHost(func(h *host) bool { return !h.controlPlane && !h.denied })
	if h == nil {
		return
	}
	w.tell("%s ends", h.name)
	h.ended = true
	switch h.source {
	case machine.AWS:
		w.bed.AWS.Update(h.instance.ID, func(in *awssim.Instance) { in.State = "terminated" })
	case machine.ClusterAPI:
		expect.OK(w.t, w.api.Dynamic.Tracker().Delete(capiMachine, "default", strings.TrimPrefix(h.name, "bm-")))
	}
	switch w.random.IntN(3) {
	case 0:
		w.deleteNode(h.name)
		w.settle()
	case 1:
		w.report(h, corev1.ConditionUnknown)
	}
}

// registerAgain is `kubeadm reset` and a rejoin. The others get their turn while the machine has no Node.
func (w *world) registerAgain() {
	h := w.anyHost(func(h *host) bool { return h.ready && !h.denied && !h.controlPlane })
	if h == nil {
		return
	}
	w.tell("%s is reset, and its Node is deleted", h.name)
	h.serving = nil
	w.deleteNode(h.name)
	w.settle()
	if h.source == machine.AWS && w.oneIn(2) {
		w.restart(w.replicas[:]...) // so that neither remembers the Node
	}
	w.rogueAsks()
	w.podAsksOn(h)
	w.joinByToken(h)
}

func (w *world) loseKeys() {
	h := w.anyHost(func(h *host) bool { return w.hasAgent(h) && !h.denied })
	if h == nil {
		return
	}
	w.tell("%s loses its keys", h.name)
	h.client = nil
	h.serving = nil
	w.serve(h)
	w.podAsksOn(h)
}

func (w *world) serveAll() {
	w.tell("every machine renews")
	for _, h := range w.hosts {
		if !h.ended {
			w.serve(h)
		}
	}
}

func (w *world) renew(h *host) answer {
	if w.hasAgent(h) {
		return w.issue(h.itself(), w.anyReplica(), h, slices.Concat(h.client, h.serving)...)
	}
	return w.ask(h.itself(), h.name, h.listed()...)
}

// serve fails unless a machine that is not denied gets its certificate, at once or after the operator has done as the refusals say.
func (w *world) serve(h *host) {
	w.t.Helper()
	for range 8 {
		got := w.renew(h)
		if got.cert != nil || h.denied {
			return
		}
		w.follow(h, got)
	}
	w.t.Fatalf("no advice got %s its certificate", h.name)
}
