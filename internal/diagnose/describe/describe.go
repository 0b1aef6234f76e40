// Package describe gathers all that is known of one node: what a server sees now, and what the audit logs have.
package describe

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// recent is how many records of each kind are kept.
const recent = 5

// A Report is one node. What is not known is absent.
type Report struct {
	Name      string         `json:"name,omitempty"`
	Source    machine.Source `json:"source,omitempty"`
	MachineID string         `json:"machineID,omitempty"`
	// SourceError says why no source has a live machine for it.
	SourceError string   `json:"sourceError,omitempty"`
	Names       []string `json:"names,omitempty"`
	Addresses   []string `json:"addresses,omitempty"`

	Node *Node `json:"node,omitempty"`
	// ClusterError says why Kubernetes could not be asked.
	ClusterError string   `json:"clusterError,omitempty"`
	Kubelet      *Kubelet `json:"kubelet,omitempty"`
	Agent        *Agent   `json:"agent,omitempty"`

	// Ban is absent if the node is not expelled, or if the bans could not be read.
	Ban *ban.Ban `json:"ban,omitempty"`

	Denied        []Order   `json:"denied,omitempty"`
	Allowed       []Order   `json:"allowed,omitempty"`
	ReissueAt     time.Time `json:"reissueAt,omitzero"`
	JoinedAt      time.Time `json:"joinedAt,omitzero"`
	RejoinUntil   time.Time `json:"rejoinUntil,omitzero"`
	HeldAddresses []string  `json:"heldAddresses,omitempty"`

	// The latest records of each kind, oldest first.
	Certificates []*audit.Record `json:"certificates"`
	Refusals     []*audit.Record `json:"refusals"`
	Changes      []*audit.Record `json:"changes"`
	Logs         history.Logs    `json:"logs"`

	// ServerProblems keep replicas from issuing to any node.
	ServerProblems []string `json:"serverProblems,omitempty"`
	// Next is what to do.
	Next string `json:"next"`

	now time.Time
}

// A Node is what Kubernetes has.
type Node struct {
	CreatedAt      time.Time `json:"createdAt"`
	Ready          bool      `json:"ready"`
	KubeletVersion string    `json:"kubeletVersion,omitempty"`
	// WouldRefuse is what a request from its kubelet would be told now, if that is no certificate.
	WouldRefuse string `json:"wouldRefuse,omitempty"`
}

// A Kubelet is what it served just now.
type Kubelet struct {
	Address  string        `json:"address"`
	Verdict  probe.Verdict `json:"verdict"`
	Detail   string        `json:"detail,omitempty"`
	Serial   string        `json:"serial,omitempty"`
	Issuer   string        `json:"issuer,omitempty"`
	CA       string        `json:"ca,omitempty"`
	Names    []string      `json:"names,omitempty"`
	NotAfter time.Time     `json:"notAfter,omitzero"`
	// RenewsFrom and RenewsBy are set if a trusted CA issued it.
	RenewsFrom time.Time `json:"renewsFrom,omitzero"`
	RenewsBy   time.Time `json:"renewsBy,omitzero"`
}

// An Agent is its last check-in.
type Agent struct {
	SeenAt time.Time `json:"seenAt"`
	Mode   string    `json:"mode"`
}

// An Order is a denial, or a waiver of the key proof.
type Order struct {
	Node   string    `json:"node"`
	By     string    `json:"by"`
	Until  time.Time `json:"until,omitzero"`
	Reason string    `json:"reason,omitempty"`
}

func timeOf(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

func ordersOf(orders []*pb.NodeOrder) (all []Order) {
	for _, o := range orders {
		all = append(all, Order{Node: o.GetNode(), By: o.GetBy(), Until: timeOf(o.GetUntil())})
	}
	return all
}

// Describe takes a node's name, a machine's ID or an address. It fails if nothing at all is known of that.
func Describe(ctx context.Context, server pb.AdminServiceClient, logs history.Logs, bans ban.Bans, given string, now time.Time) (*Report, error) {
	d, err := server.DescribeNode(ctx, &pb.DescribeNodeRequest{Node: given})
	if err != nil {
		return nil, err
	}
	known := d.GetNode()
	r := &Report{
		Name: known.GetName(), Source: machine.Source(known.GetSource()), MachineID: known.GetMachineId(), SourceError: known.GetSourceError(),
		Names: d.GetNames(), Addresses: d.GetAddresses(), ClusterError: d.GetClusterError(), HeldAddresses: known.GetHeldAddresses(),
		Denied: ordersOf(d.GetDenied()), Allowed: ordersOf(d.GetAllowed()),
		ReissueAt: timeOf(d.GetReissueAt()), JoinedAt: timeOf(d.GetJoinedAt()), RejoinUntil: timeOf(d.GetRejoinUntil()),
		Certificates: []*audit.Record{}, Refusals: []*audit.Record{}, Changes: []*audit.Record{}, Logs: logs, now: now,
		ServerProblems: d.GetServerProblems(),
	}
	r.Ban = bans.Of(cmp.Or(r.Name, given))
	if node := d.GetRegistration(); node != nil {
		r.Node = &Node{CreatedAt: timeOf(node.GetCreatedAt()), Ready: node.GetReady(), KubeletVersion: node.GetKubeletVersion()}
		if preview := known.GetTrial(); preview.GetReason() != "" {
			r.Node.WouldRefuse = preview.GetReason() + ": " + preview.GetMessage()
		}
	}
	if agent := d.GetAgent(); agent != nil {
		r.Agent = &Agent{SeenAt: timeOf(agent.GetSeenAt()), Mode: strings.ToLower(strings.TrimPrefix(agent.GetMode().String(), "AGENT_MODE_"))}
	}
	if d.GetServed() != nil {
		r.judge(d)
	}
	if err := r.readLogs(ctx, given); err != nil {
		return nil, err
	}
	if r.Name+r.MachineID == "" && len(r.Certificates)+len(r.Refusals)+len(r.Changes)+len(r.Denied) == 0 && r.Ban == nil {
		return nil, r.unknown(given)
	}
	r.Next = r.advise(cmp.Or(r.Name, given))
	return r, nil
}

func (r *Report) unknown(given string) error {
	causes := append([]string{r.SourceError, r.ClusterError}, r.Logs.Caveats()...)
	message := "found no Node, machine or audit record for " + given
	for _, cause := range slices.DeleteFunc(causes, func(cause string) bool { return cause == "" }) {
		message += "; " + cause
	}
	return errors.New(message)
}

func (r *Report) judge(d *pb.DescribeNodeResponse) {
	k := &Kubelet{Address: d.GetKubeletAddress(), Verdict: probe.Unreachable, Detail: d.GetServed().GetError()}
	r.Kubelet = k
	chain, err := rpc.ParseChain(d.GetServed().GetChain())
	if d.GetServed().GetNoCertificate() {
		k.Verdict, k.Detail = probe.NoCertificate, probe.ErrNoCertificate.Error()
	}
	if err != nil {
		return
	}
	roots, _ := rpc.ParseChain(d.GetTrustBundle().GetCertificates()) // a server with no keyset trusts nothing
	host, _, _ := net.SplitHostPort(k.Address)
	leaf := chain[0]
	k.Verdict, k.Detail = probe.Judge(chain, roots, host, r.now)
	k.Serial = leaf.SerialNumber.Text(16)
	k.Issuer = probe.Name(leaf.Issuer)
	k.CA = bundle.IssuerID(leaf, roots)
	k.Names = pkiutil.Names(leaf)
	k.NotAfter = leaf.NotAfter
	if k.CA != "" {
		k.RenewsFrom, k.RenewsBy = renewal(leaf, r.Agent != nil && r.Agent.Mode == "file")
	}
}

// renewal returns the window in which a kubelet renews, or an agent that does it for one.
func renewal(leaf *x509.Certificate, byAgent bool) (from, by time.Time) {
	if byAgent {
		return probe.AgentRenewsAt(leaf), probe.AgentRenewsAt(leaf)
	}
	return probe.RenewsFrom(leaf), probe.RenewedBy(leaf)
}

func (r *Report) readLogs(ctx context.Context, given string) error {
	about := slices.Concat([]string{given, r.Name, r.MachineID}, r.Names, r.Addresses)
	about = slices.DeleteFunc(about, func(name string) bool { return name != given && !machine.ValidName(name) && net.ParseIP(name) == nil })
	_, err := r.Logs.Read(ctx, &pb.ReadAuditRequest{Nodes: about[:min(len(about), rpc.MaxAuditTerms)]}, func(line []byte) error {
		record := history.Decode(line)
		kind := &r.Refusals
		if record.Certificate != nil {
			kind = &r.Certificates
		} else if record.Change != nil {
			kind = &r.Changes
			r.explainOrders(record)
		}
		*kind = append((*kind)[max(0, len(*kind)-recent+1):], record)
		return nil
	})
	r.Logs.DropOldGaps(r.now)
	return err
}

// explainOrders gives each order the reason in the latest record of it.
func (r *Report) explainOrders(record *audit.Record) {
	orders := map[string][]Order{"deny": r.Denied, "allow": r.Allowed}[record.Change.Action]
	for i := range orders {
		if record.Event == audit.Changing && record.Caller == orders[i].By && slices.Contains(record.Change.Nodes, orders[i].Node) {
			orders[i].Reason = record.Change.Reason
		}
	}
}
