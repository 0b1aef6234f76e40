package cluster

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const cacheVersion = 1

// saved is the last known state. With it, a server that restarts while the API is down can still check key proofs.
type saved struct {
	FormatVersion int             `json:"formatVersion"`
	ReadyNodes    []savedNode     `json:"readyNodes"`
	ClientCAs     [][]byte        `json:"clientCAs"`
	ServiceCIDRs  []netip.Prefix  `json:"serviceCIDRs"`
	APIServerDNS  []string        `json:"apiServerNames"`
	APIServerIPs  []netip.Addr    `json:"apiServerAddresses"`
	APIServers    []string        `json:"apiServers,omitempty"`
	OtherReplicas []string        `json:"otherReplicas,omitzero"`
	Backers       machine.Backers `json:"backers,omitempty"`
}

// A savedNode lets the server tell a caller that it needs a key, where it could otherwise only say to wait.
type savedNode struct {
	Name       string    `json:"name"`
	Created    time.Time `json:"created"`
	ReadySince time.Time `json:"readySince,omitzero"`
}

func (v *View) restore() {
	data, err := bounded.ReadFile(v.CacheFile, bounded.Large)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	v.reached.Store(true) // even if the file is damaged
	var s saved
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	if err == nil && s.FormatVersion != cacheVersion {
		err = fmt.Errorf("it has format version %d", s.FormatVersion)
	}
	f := &facts{
		apiServers: s.APIServers, otherReplicas: s.OtherReplicas, backers: s.Backers,
		serviceCIDRs: s.ServiceCIDRs, served: policy.Names{DNS: s.APIServerDNS, IPs: s.APIServerIPs},
	}
	if err == nil && len(s.ClientCAs) > 0 {
		f.clientCAs, err = rpc.ParseChain(s.ClientCAs)
	}
	if err != nil {
		v.Log.Error("ignoring the saved state of the cluster", "file", v.CacheFile, "error", err)
		return
	}
	v.facts.Store(f)
	v.remembered = make(map[string]savedNode, len(s.ReadyNodes))
	for _, n := range s.ReadyNodes {
		v.remembered[n.Name] = n
	}
}

func (v *View) save() error {
	if !v.Synced() || !v.dirty.Swap(false) {
		return nil
	}
	f := v.facts.Load()
	s := saved{
		FormatVersion: cacheVersion, ClientCAs: rpc.EncodeChain(f.clientCAs), ServiceCIDRs: f.serviceCIDRs,
		APIServerDNS: f.served.DNS, APIServerIPs: f.served.IPs, APIServers: f.apiServers, OtherReplicas: f.otherReplicas, Backers: f.backers,
	}
	for _, n := range v.nodes.all() {
		if !n.ReadySince.IsZero() {
			s.ReadyNodes = append(s.ReadyNodes, savedNode{Name: n.Name, Created: n.Created.UTC(), ReadySince: n.ReadySince.UTC()})
		}
	}
	slices.SortFunc(s.ReadyNodes, func(a, b savedNode) int { return strings.Compare(a.Name, b.Name) })
	data, err := json.Marshal(s)
	// Most updates of a Node change nothing here, and this disk is often etcd's.
	if old, _ := bounded.ReadFile(v.CacheFile, bounded.Large); err == nil && !bytes.Equal(old, data) {
		err = pkiutil.WriteFile(v.CacheFile, data, 0o600)
	}
	if err != nil {
		v.dirty.Store(true)
	}
	return err
}
