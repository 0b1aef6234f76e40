// Package values reads a cluster, and proposes values for the Helm chart with the reason for each.
package values

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/kubeadm"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/instanceid"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// A Proposal is the text of a values file.
type Proposal struct {
	// Missing is what the operator must add before it works.
	Missing []string

	// keyless is set once the servers are to have no CA.
	keyless                       bool
	top, machines, policy, bundle []string
	domains                       []string
	serviceRanges                 []netip.Prefix
	// sdk is set once EC2 has been read.
	sdk *aws.Config
}

// comment makes text safe to put after a #, whoever wrote it.
func comment(format string, args ...any) string {
	return "# " + text.Printable(fmt.Sprintf(format, args...))
}

// value returns JSON, which is YAML that no name can break out of.
func value[T any](v T) string {
	encoded, _ := json.Marshal(v) // it takes only strings, and lists of them
	return string(encoded)
}

func (p *Proposal) miss(section *[]string, format string, args ...any) {
	p.Missing = append(p.Missing, fmt.Sprintf(format, args...))
	*section = append(*section, comment("MISSING: "+format+".", args...))
}

// under puts lines under a key, if there are any.
func under(key string, lines []string) []string {
	if len(lines) == 0 {
		return nil
	}
	out := []string{key + ":"}
	for _, line := range lines {
		out = append(out, "  "+line)
	}
	return out
}

func (p *Proposal) String() string {
	rules := slices.Clone(p.policy)
	if domains := slices.Compact(slices.Sorted(slices.Values(p.domains))); len(domains) > 0 {
		rules = append(rules, comment("Nodes have these domains after the first label of their names."), "nodeDomains: "+value(domains))
	}
	config := slices.Concat(under("policy", rules), under("bundle", p.bundle))
	lines := slices.Concat([]string{"# Values for the kubelet-ca chart. Each is a guess from the cluster, so read them before you install."},
		p.top, under("machines", p.machines), under("config", config))
	return strings.Join(lines, "\n") + "\n"
}

// Propose reads the cluster, and tries what it proposes on each Node. It calls loadAWS only if the servers would run on AWS.
// With noKey, the servers only approve even where they could have the CA's key.
func Propose(ctx context.Context, cluster *doctor.Cluster, noKey bool, loadAWS func(context.Context) (aws.Config, error)) (*Proposal, error) {
	snapshot, err := cluster.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	onAWS, others, virtual := sortNodes(snapshot.Nodes)
	if len(onAWS)+len(others) == 0 {
		return nil, errors.New("the cluster has no Node that is a machine")
	}
	p := &Proposal{keyless: noKey}
	if name := kubeadmName(ctx, cluster); len(onAWS) > 0 {
		p.proposeAWS(ctx, onAWS, name, loadAWS)
	} else {
		p.top = append(p.top, comment("kubeadm's name for the cluster, or its default. Any name will do."), "clusterName: "+value(name))
	}
	if err := errors.Join(p.proposeControlPlane(ctx, cluster, snapshot.Nodes), p.proposeMetrics(ctx, cluster)); err != nil {
		return nil, err
	}
	for _, what := range snapshot.Unknown {
		p.miss(&p.top, "a server may refuse Nodes for %s. Run this where that can be read, such as on a control-plane host", what)
	}
	for _, name := range namesOf(virtual) {
		p.miss(&p.top, "%s looks like a virtual kubelet, so list its service account in config.csr.virtualKubelets (docs/virtual-kubelets.md)", name)
	}
	known, err := gather(ctx, cluster, snapshot, p.serviceRanges)
	if err != nil {
		return nil, err
	}
	p.proposeHostNetworks(onAWS, known)
	return p, p.serve(ctx, cluster, p.newPlan(others, len(onAWS) == 0, known))
}

// sortNodes leaves EC2 out of it if the control plane is elsewhere, since the servers would have no credentials for it.
func sortNodes(nodes []fleet.Node) (onAWS, others, virtual []fleet.Node) {
	controlPlane := slices.DeleteFunc(slices.Clone(nodes), func(n fleet.Node) bool { return !n.ControlPlane })
	canReadEC2 := len(controlPlane) == 0 || slices.ContainsFunc(controlPlane, isInstance)
	for _, node := range nodes {
		switch {
		case canReadEC2 && isInstance(node):
			onAWS = append(onAWS, node)
		case node.Machine || isInstance(node):
			others = append(others, node)
		default:
			virtual = append(virtual, node)
		}
	}
	return onAWS, others, virtual
}

func isInstance(n fleet.Node) bool {
	return n.InstanceID != "" || membership.RegionOf(n.Name) != "" || instanceid.Valid(machine.FirstLabel(n.Name))
}

func namesOf(nodes []fleet.Node) (names []string) {
	for i := range nodes {
		names = append(names, nodes[i].Name)
	}
	return names
}

func kubeadmName(ctx context.Context, cluster *doctor.Cluster) string {
	config, err := kubeadm.ReadClusterConfig(ctx, cluster.Client)
	if err != nil || names.CheckClusterName(config.ClusterName()) != nil {
		return "kubernetes"
	}
	return config.ClusterName()
}
