// Package cluster is what the server knows of Kubernetes. It outlasts the API:
// the last known state is kept in memory and on disk.
package cluster

import (
	"context"
	"crypto/x509"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

const (
	factsInterval = 10 * time.Second
	saveInterval  = 5 * time.Second
	// settleTimeout is how long a request waits for a server that has just started to find out about the API.
	settleTimeout = 3 * time.Second
)

// Options configure a View.
type Options struct {
	// API is nil where the server runs with no Kubernetes API.
	API       *API
	CacheFile string
	// APIServerCert is a file that may not exist.
	APIServerCert string
	// Installed is set if the server can have started only once the cluster was up, whatever its files say.
	Installed bool
	Log       *slog.Logger
}

// A View is safe for concurrent use.
type View struct {
	Options
	nodes *nodeStore
	facts atomic.Pointer[facts]
	// remembered has the Ready Nodes of the last run.
	remembered map[string]savedNode
	dirty      atomic.Bool

	// contact is the outcome of the last attempt to reach the API, or nil before the first.
	contact atomic.Pointer[contact]
	// reached is set once the API has answered, in this run or an earlier one.
	reached atomic.Bool
	// factsRead is set once the facts have come from the API in this run. factsErr is of the last attempt.
	factsRead atomic.Bool
	factsErr  atomic.Pointer[error]
	// version is the cluster's resource version at the last contact. Only keepInContact uses it.
	version string
	// ContactChanged fires when the API stops or starts answering.
	ContactChanged loop.Signal
}

// NewView returns a view that knows what the last run saved.
func NewView(o Options) (*View, error) {
	v := &View{Options: o}
	v.nodes = &nodeStore{changed: func() { v.dirty.Store(true) }}
	v.facts.Store(&facts{})
	v.reached.Store(o.Installed)
	v.restore()
	return v, v.readAPIServerCert()
}

// Run follows the cluster until ctx ends.
func (v *View) Run(ctx context.Context) {
	noAPI := v.API == nil
	loop.Run(ctx, v.Log, []loop.Task{
		{Name: "reading the API server's certificate", Every: factsInterval, Do: func(context.Context) error { return v.readAPIServerCert() }},
		{Name: "following the Nodes", Run: func(ctx context.Context) { v.nodes.follow(ctx, v.API) }, Off: noAPI},
		{Name: "keeping in contact", Run: v.keepInContact, Off: noAPI},
		{Name: "reading the cluster's settings", Every: factsInterval, Do: v.readFacts, Off: noAPI},
		// The first save is prompt, since the file also records that the cluster exists.
		{Name: "saving the cluster's state", After: v.Synced, Every: saveInterval, Do: func(context.Context) error { return v.save() }, Off: noAPI},
	}...)
	if err := v.save(); err != nil {
		v.Log.Error("failed at saving the cluster's state", "error", err)
	}
}

// Node returns a Node as it was last seen in this run.
func (v *View) Node(name string) (fleet.Node, bool) { return v.nodes.named(name) }

// Nodes returns every Node as it was last seen in this run.
func (v *View) Nodes() []fleet.Node { return copies(v.nodes.all()) }

// Listing returns the Nodes that list an address.
func (v *View) Listing(addr netip.Addr) []fleet.Node { return v.nodes.listing(addr) }

// Labelled returns the Nodes whose names have this first label.
func (v *View) Labelled(label string) []fleet.Node { return v.nodes.labelled(label) }

// Listings counts the times that all Nodes were listed, or their watch was mended. When it changes, what the server has stored in the cluster may have been lost in a restore.
func (v *View) Listings() uint64 { return v.nodes.listings.Load() }

// Moved fires when a Node is added or deleted, or its addresses or its readiness change.
func (v *View) Moved() *loop.Signal { return &v.nodes.moved }

// IsReal reports whether a Node of that name is a machine.
func (v *View) IsReal(name string) bool {
	n, ok := v.Node(name)
	return ok && n.Machine
}

// DialledAt implements policy.RealNodes.
func (v *View) DialledAt(addr netip.Addr) (string, bool) {
	nodes := v.nodes.dialledAt(addr)
	if len(nodes) == 0 {
		return "", false
	}
	return nodes[0].Name, true
}

// ClientCAs returns the CAs by which the API server authenticates client certificates.
func (v *View) ClientCAs() []*x509.Certificate { return v.facts.Load().clientCAs }

// Facts returns what policy needs to know of the cluster.
func (v *View) Facts(orders policy.Orders, now time.Time) *policy.Facts {
	f := v.facts.Load()
	hosts := kube.HostsOf(f.apiServers)
	return &policy.Facts{Now: now, Orders: orders, ServiceCIDRs: f.serviceCIDRs, APIServerHosts: hosts, APIServer: policy.Names{
		DNS: slices.Concat(f.served.DNS, f.onDisk.DNS), IPs: slices.Concat(f.served.IPs, f.onDisk.IPs, hosts),
	}}
}

// OtherReplicas returns the addresses that RememberReplicas was last given, in this run or an earlier one. It is nil if there has been no such call.
func (v *View) OtherReplicas() []string { return v.facts.Load().otherReplicas }

// RememberReplicas keeps where the other replicas are, for when their Leases cannot be read.
func (v *View) RememberReplicas(addresses []string) {
	v.update(func(f *facts) { f.otherReplicas = append([]string{}, addresses...) })
}

// Backers returns what RememberBackers was last given, in this run or an earlier one.
func (v *View) Backers() machine.Backers { return v.facts.Load().backers }

// RememberBackers keeps what the cloud has learned of its machines' names, for a restart during an outage.
func (v *View) RememberBackers(backers machine.Backers) {
	v.update(func(f *facts) { f.backers = backers })
}
