package model_test

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
)

// These leave out the two moves that docs/security.md says no product could tell from an honest one. Nobody lists the address
// of a range's machine while its Node is not Ready, and nobody uses a token for the name of a worker whose Node is not Ready.
// They also leave alone what a denied machine only lists, since to deny a node is to have the server ignore that.

// A rogue is a worker of a range whose root is hostile. It has its own kubelet's credentials.
type rogue struct {
	name      string
	listed    []string
	certified map[string]bool
}

// newRogue replaces one that the operator has caught.
func (w *world) newRogue() {
	w.rogue = &rogue{name: w.unique("rogue"), certified: map[string]bool{}}
	w.rogueLists()
}

func (w *world) rogueLists(addresses ...string) {
	w.tell("%s lists %s", w.rogue.name, addresses)
	w.rogue.listed = addresses
	w.editNode(w.rogue.name, func(node *corev1.Node) { w.setStatus(node, corev1.ConditionTrue, addresses...) })
}

// rogueAsks asks for all that it lists, and then for one of them, as a kubelet that is refused goes on asking.
func (w *world) rogueAsks() {
	r := w.rogue
	if len(r.listed) == 0 {
		return
	}
	for _, addresses := range [][]string{r.listed, {pick(w, r.listed)}} {
		if w.ask(caller{who: r.name}, r.name, addresses...).cert == nil {
			continue
		}
		for _, address := range addresses {
			r.certified[address] = true
		}
		if len(r.certified) > 16 {
			w.t.Fatalf("%s has live certificates for %d addresses", r.name, len(r.certified))
		}
		return
	}
}

func mayBeListed(h *host) bool {
	return (h.source != machine.Ranges && h.vlanAddress == "") || (h.ready && !h.denied)
}

// rogueLiesInWait lists the addresses of live machines, and perhaps one that DHCP has yet to give out.
func (w *world) rogueLiesInWait() {
	var addresses []string
	for range 3 {
		if h := w.anyHost(func(h *host) bool { return h.source == machine.Ranges && mayBeListed(h) }); h != nil {
			addresses = append(addresses, h.address)
		}
	}
	if h := w.anyHost(func(h *host) bool { return h.vlanAddress != "" && mayBeListed(h) }); h != nil {
		addresses = append(addresses, h.vlanAddress)
	}
	if address, free := w.lease("192.0.2."); free {
		addresses = append(addresses, address)
	}
	w.rogueLists(slices.Compact(slices.Sorted(slices.Values(addresses)))...)
}

func (w *world) rogueHarvests() {
	addresses := make([]string, 8)
	block := w.random.IntN(250)
	for i := range addresses {
		addresses[i] = fmt.Sprintf("172.16.%d.%d", block, i+1)
	}
	w.rogueLists(addresses...)
}

func (w *world) rogueAsksForAnything() {
	if h := w.anyHost(mayBeListed); h != nil {
		w.rogueLists(h.address)
		w.ask(caller{who: w.rogue.name}, w.rogue.name, pick(w, h.names()))
	}
}

func (w *world) rogueListsWhatIsNoNodes() {
	w.rogueLists(pick(w, []string{balancerAddress, serviceAddress, apiServiceAddress}))
}

func (w *world) podAsks() {
	if h := w.anyHost(func(h *host) bool { return h.source == machine.AWS }); h != nil {
		w.podAsksOn(h)
	}
}

// podAsksOn has an instance's credentials and address, and none of its keys. It may have the rogue's.
func (w *world) podAsksOn(h *host) {
	if !w.hasAgent(h) {
		return
	}
	pod := caller{who: "a Pod on " + h.name}
	w.issue(pod, w.anyReplica(), h)
	w.issue(pod, w.anyReplica(), h, testbed.ClientKey(w.bed.CA, w.rogue.name))
	if joined, err := w.anyReplica().Join(h.instance.Credentials, client.JoinRequest{}); err == nil {
		w.check(pod, answer{cert: joined.Serving.Chain[0]})
	}
}

// tokenTakesOver gets a live node's credentials, and uses them in every way. The operator then lifts the denial, which the thief does not wait for.
func (w *world) tokenTakesOver() {
	h := w.anyHost(func(h *host) bool { return !h.denied && (h.ready || h.controlPlane) })
	if h == nil {
		return
	}
	w.tell("a token takes the name %s over", h.name)
	thief := caller{who: "the token's holder"}
	key := w.useToken(h.name)
	w.ask(thief, h.name, h.name, h.address)
	if w.hasAgent(h) {
		w.issue(thief, w.anyReplica(), h, key)
	}
	w.editNode(h.name, func(node *corev1.Node) { w.setStatus(node, corev1.ConditionTrue) })
	w.rogueLists(h.address)
	w.rogueAsks()
	w.report(h, corev1.ConditionTrue)
	w.serve(h)
}

// tokenTakesAnotherName joins as a Ready instance, under a name of its that its Node does not have.
func (w *world) tokenTakesAnotherName() {
	h := w.anyHost(func(h *host) bool { return h.source == machine.AWS && h.ready })
	if h == nil {
		return
	}
	alias := pick(w, []string{h.instance.ID, machine.FirstLabel(h.name), h.instance.ID + ".other.example"})
	w.tell("a token joins as %s, which is %s", alias, h.name)
	key := w.useToken(alias)
	if w.oneIn(2) {
		w.editNode(alias, func(node *corev1.Node) { w.setStatus(node, corev1.ConditionTrue, h.address) })
	}
	thief := caller{who: "the token's holder"}
	w.ask(thief, alias, h.address)
	if w.hasAgent(h) {
		w.issue(thief, w.anyReplica(), h, key)
	}
	w.serve(h)
	w.deleteNode(alias)
	w.settle()
}

// tokenRegisters joins under a name that no Node has.
func (w *world) tokenRegisters() {
	names := []string{foreignName, balancerName}
	if h := w.anyHost(func(h *host) bool { return !h.denied }); h != nil {
		names = append(names, machine.FirstLabel(h.name)+".other.example")
		// A cloud's or a Machine's host may itself go by this name.
		if h.ready || h.source == machine.Ranges {
			names = append(names, machine.FirstLabel(h.name)+"."+cloudDomain)
		}
		if h.source != machine.AWS && machine.FirstLabel(h.name) != h.name {
			names = append(names, machine.FirstLabel(h.name))
		}
	}
	name := pick(w, names)
	w.tell("a token joins as %s", name)
	w.useToken(name)
	w.editNode(name, func(node *corev1.Node) { w.setStatus(node, corev1.ConditionTrue, name, machine.FirstLabel(name)) })
	thief := caller{who: "the token's holder"}
	w.ask(thief, name, name)
	w.ask(thief, name, machine.FirstLabel(name))
	w.ask(thief, name, machine.FirstLabel(name)+"."+cloudDomain)
	w.deleteNode(name)
	w.settle()
}
