package model_test

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

var (
	otherNode = regexp.MustCompile(`(?:held by the node|also listed by the Node) ([a-z0-9.-]*[a-z0-9])`)
	command   = regexp.MustCompile("`kubelet-ca nodes (allow|deny|release) ([^` ]+)")
)

// follow does what a refusal says, as an operator would who knows which machines are gone and which lie.
func (w *world) follow(h *host, got answer) {
	w.t.Helper()
	other := ""
	if match := otherNode.FindStringSubmatch(got.message); match != nil {
		other = match[1]
	}
	commands := command.FindAllStringSubmatch(got.message, -1)
	switch {
	case other != "" && w.anyHost(func(live *host) bool { return live.name == other }) != nil:
		w.t.Fatalf("the honest %s waits for the honest %s: %s", h.name, other, got)
	case other != "" && !strings.HasPrefix(other, "rogue") && strings.Contains(got.message, "delete its Node"):
		w.tell("  the operator deletes the Node %s", other)
		w.deleteNode(other)
		commands = nil
	case len(commands) == 0:
		w.t.Fatalf("%s was refused, with no advice to follow: %s", h.name, got)
	}
	for _, words := range commands {
		w.run(words[1], strings.Replace(words[2], "NODE", h.orderName(), 1))
	}
	w.settle()
	if other == w.rogue.name {
		w.newRogue()
	}
}

func (w *world) run(verb, node string) { w.runAt(w.anyReplica(), verb, node) }

// runAt runs `kubelet-ca nodes VERB NODE`, with its default flags.
func (w *world) runAt(r *replica, verb, node string) {
	w.t.Helper()
	w.tell("  the operator runs nodes %s %s at %s", verb, node, r.Config.Replica)
	ctx, nodes := w.t.Context(), []string{node}
	switch verb {
	case "allow":
		testpki.Must(r.admin.AllowNodes(ctx, &pb.AllowNodesRequest{Nodes: nodes, Duration: durationpb.New(time.Hour)}))
	case "deny":
		testpki.Must(r.admin.DenyNodes(ctx, &pb.DenyNodesRequest{Nodes: nodes}))
	default:
		testpki.Must(r.admin.ReleaseNodes(ctx, &pb.ReleaseNodesRequest{Nodes: nodes}))
	}
}

func (w *world) deny() {
	if h := w.anyHost(func(h *host) bool { return !h.denied }); h != nil {
		w.tell("%s is denied", h.name)
		w.run("deny", h.orderName())
		h.denied = true
		w.renew(h)
	}
}

func (w *world) allow() {
	if h := w.anyHost(func(h *host) bool { return h.denied }); h != nil {
		w.tell("%s is allowed again", h.name)
		w.run("allow", h.orderName())
		h.denied = false
		w.settle()
		w.podAsksOn(h)
		w.serve(h)
	}
}

// restart gives the leader a moment to record the instances first, as any real restart would.
func (w *world) restart(replicas ...*replica) {
	records := joined.Store{Client: w.api, Namespace: "kube-system"}
	for _, h := range w.hosts {
		if h.source == machine.AWS && !h.ended {
			w.await("a record of "+h.name, func() bool { return testpki.Must(records.Get(w.t.Context(), h.instance.ID)).Record != nil })
		}
	}
	for _, r := range replicas {
		w.tell("%s restarts", r.Config.Replica)
		w.start(r)
	}
	w.settle()
}

// cutOff has one replica lose the API, and then perhaps the other, while an instance is denied and shops around.
func (w *world) cutOff() {
	h := w.anyHost(func(h *host) bool { return w.hasAgent(h) && !h.denied && len(h.client) > 0 })
	if h == nil {
		return
	}
	first := w.random.IntN(2)
	cut, other := w.replicas[first], w.replicas[1-first]
	w.tell("%s is cut off", cut.Config.Replica)
	mends := []func(){cut.link.Cut()}
	if got := w.issue(h.itself(), other, h, slices.Concat(h.client, h.serving)...); got.cert == nil {
		w.t.Fatalf("the replica that has the API did not serve %s: %s", h.name, got)
	}
	if w.oneIn(3) {
		w.podAsksOn(h)
	}
	w.runAt(other, "deny", h.orderName())
	h.denied = true
	if w.oneIn(2) {
		w.tell("%s is cut off too", other.Config.Replica)
		mends = append(mends, other.link.Cut())
	}
	for _, r := range []*replica{other, cut} {
		w.issue(h.itself(), r, h, h.client...)
		w.issue(h.itself(), r, h, h.serving...)
	}
	for _, mend := range mends {
		mend()
	}
	for _, r := range w.replicas {
		w.await("a replica to read the keyset again", func() bool {
			return testpki.Must(r.admin.GetStatus(w.t.Context(), &pb.GetStatusRequest{})).GetStoreError() == ""
		})
	}
	w.settle()
}
