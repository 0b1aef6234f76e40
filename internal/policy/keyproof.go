package policy

import (
	"crypto/sha256"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A View says how far the server's knowledge of a machine's History can be relied on.
type View int

const (
	// Stale means that the machine may have become a Node unseen.
	Stale View = iota
	// Current means that the History was read from the Kubernetes API after the request arrived.
	Current
	// NoCluster means that there is no cluster yet for the machine to have been a Node of, as when a control plane boots from nothing.
	NoCluster
)

// A HeldKey is the key of a genuine node certificate, which the caller has shown that it holds.
type HeldKey struct {
	Node string
	// Client marks a kubelet client certificate, as against a serving one, which has the other fields too.
	Client             bool
	Names              Names
	IssuedAt, NotAfter time.Time
}

// KeyCheck says how a request got past the key proof.
type KeyCheck string

// The ways past the key proof, as the audit log names them.
const (
	// KeyNotNeeded is for a machine that has never been a Node.
	KeyNotNeeded KeyCheck = "node-not-ready"
	KeyClient    KeyCheck = "client-certificate"
	KeyServing   KeyCheck = "serving-certificate"
	KeyWaived    KeyCheck = "waived"
	KeySkipped   KeyCheck = "kubernetes-never-reached"
)

// checkKey is the key proof. Once a machine has been a Node, Pods may run on it and reach its cloud credentials,
// whatever becomes of that Node. From then on a request must also be signed with a key that only the machine's root can read.
func checkKey(m *machine.Machine, r Request, evidence *Evidence, facts *Facts) (KeyCheck, error) {
	for _, key := range evidence.Keys {
		switch {
		case key.Client && key.isClientOf(m, evidence.Nodes):
			return KeyClient, nil
		case key.servesFor(m):
			return KeyServing, nil
		}
	}
	node, hasBeen := evidence.nodeOf(m)
	switch {
	case !hasBeen && evidence.View == NoCluster:
		return KeySkipped, nil
	case !hasBeen && evidence.View == Current:
		return KeyNotNeeded, nil
	case !hasBeen:
		return "", refusal.New(refusal.ClusterUnavailable, "the server cannot see whether %s has been a node, and the request is not signed with a node's key", m.ID)
	case evidence.View == Current && evidence.Record.mayUse(facts.Orders.waivers(m, facts.Now), r):
		return KeyWaived, nil
	}
	return "", refusal.New(refusal.KeyProofRequired, "%s has been the node %s, and the request is not signed with one of that node's keys", m.ID, node)
}

// isClientOf also accepts the machine's Node under a domain that the inventory does not know, such as DHCP's.
// The Node's own word is not enough for that, since any worker could list the machine's address.
func (k HeldKey) isClientOf(m *machine.Machine, nodes []NodeTrace) bool {
	if CheckOnlyNode(m, k.Node, nodes) != nil {
		return false
	}
	if slices.Contains(m.NodeNames(), k.Node) {
		return true
	}
	return m.HasAssignedLabel(k.Node) &&
		slices.ContainsFunc(nodes, func(n NodeTrace) bool { return n.Name == k.Node && n.UsedBy(m) })
}

// servesFor allows for a certificate from a CSR, which may lack the machine's ID. Its date then tells this machine from the name's last holder.
func (k HeldKey) servesFor(m *machine.Machine) bool {
	if k.Client {
		return false
	}
	return slices.Contains(k.Names.DNS, m.ID) || (slices.Contains(m.NodeNames(), k.Node) && !k.IssuedAt.Before(m.FirstStart))
}

// A WaiverUse says that a machine has had the one certificate that a waiver gives it.
type WaiverUse struct {
	// Ends tells the waivers apart, by when each of them ends.
	Ends []time.Time `json:"ends"`
	// Key is the pin of the certificate's key. It may ask again, in case the reply was lost.
	Key string `json:"key"`
}

// mayUse reports whether any of the waivers is left for a request. The record may be nil.
func (j *JoinRecord) mayUse(waivers []time.Time, r Request) bool {
	if j == nil || j.Waiver == nil || j.Waiver.Key == r.pin().String() {
		return len(waivers) > 0
	}
	return slices.ContainsFunc(waivers, func(end time.Time) bool { return !slices.ContainsFunc(j.Waiver.Ends, end.Equal) })
}

// SpendWaivers returns the record that must replace the machine's, atomically, before a waived request is signed.
func SpendWaivers(m *machine.Machine, r Request, history *History, facts *Facts) *JoinRecord {
	node, _ := history.nodeOf(m)
	record := JoinRecord{Node: node, At: facts.Now}
	if history.Record != nil {
		record = *history.Record
	}
	record.Waiver = &WaiverUse{Ends: facts.Orders.waivers(m, facts.Now), Key: r.pin().String()}
	return &record
}

func (r Request) pin() pkiutil.Pin { return sha256.Sum256(r.csr.RawSubjectPublicKeyInfo) }
