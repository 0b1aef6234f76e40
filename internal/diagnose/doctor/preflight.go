package doctor

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// concurrentTrials is enough to fill an inventory's batches.
const concurrentTrials = 800

// Preflight is what a server would answer to each kubelet's request.
type Preflight struct {
	Nodes []preflightNode `json:"nodes"`
	// NotChecked lists the rules that cannot be tried from here.
	NotChecked []string `json:"notChecked"`
}

type preflightNode struct {
	Name       string         `json:"name"`
	InstanceID string         `json:"instanceID,omitempty"`
	Names      []string       `json:"names,omitempty"`
	Reason     refusal.Reason `json:"reason,omitempty"`
	Message    string         `json:"message,omitempty"`
}

// Preflight puts to the server's own policy the request that each Node's kubelet would file.
func (c *Cluster) Preflight(ctx context.Context, config *serverconfig.Config, inventory machine.Inventory) (*Preflight, error) {
	nodes, err := fleet.List(ctx, c.Client)
	if err != nil {
		return nil, err
	}
	report := &Preflight{Nodes: make([]preflightNode, len(nodes)), NotChecked: []string{
		"an agent's IAM role and source address, which only its own request shows",
	}}
	facts := &policy.Facts{Now: time.Now()}
	if facts.ServiceCIDRs, err = kube.ServiceRanges(ctx, c.Client); err != nil {
		report.NotChecked = append(report.NotChecked, "the Service ranges: "+err.Error())
	}
	if certs, err := pkiutil.ReadCertificates(config.Policy.APIServerCert); err == nil {
		facts.APIServer = policy.NamesOf(certs[0])
	} else {
		report.NotChecked = append(report.NotChecked, "the names in the API server's certificate: "+err.Error())
	}
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return nil, err
	}
	trial := trial{rules: config.Rules(), inventory: inventory, facts: facts, key: key}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(concurrentTrials)
	for i := range nodes {
		group.Go(func() error {
			row := &report.Nodes[i]
			row.Name = nodes[i].Name
			err := trial.run(ctx, &nodes[i], row)
			if refusal.ReasonOf(err) == refusal.EC2Unavailable {
				return fmt.Errorf("reading EC2 with your credentials: %w", errors.Unwrap(err))
			}
			if refused, ok := errors.AsType[*refusal.Error](err); ok {
				row.Reason, row.Message = refused.Reason, refused.Message()
				return nil
			}
			return err
		})
	}
	return report, group.Wait()
}

type trial struct {
	rules     *policy.Policy
	inventory machine.Inventory
	facts     *policy.Facts
	key       crypto.Signer
}

func (t trial) run(ctx context.Context, node *fleet.Node, row *preflightNode) error {
	member, err := t.inventory.ByNodeName(ctx, node.Name, node.InstanceID)
	if err != nil {
		return err
	}
	row.InstanceID = member.ID
	var names policy.Names
	for _, address := range node.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil {
			names.IPs = append(names.IPs, addr)
		} else if machine.ValidName(strings.ToLower(address.Address)) {
			names.DNS = append(names.DNS, address.Address)
		} else {
			return refusal.New(refusal.SANNotBacked, "the Node's address %q is not a DNS name", address.Address)
		}
	}
	csr, err := policy.NewCSR(t.key, node.Name, names)
	if err != nil {
		return err
	}
	checked, err := policy.CheckNodeRequest(&policy.APIRequest{
		Username: policy.NodePrefix + node.Name, Groups: []string{policy.NodeGroup}, Usages: []string{"digital signature", "server auth"}, CSR: csr,
	})
	if err != nil {
		return err
	}
	grant, err := t.rules.GrantKubelet(member, checked, t.facts)
	row.Names = grant.Names().Strings()
	return err
}

// Good reports whether there are nodes, and none would be refused.
func (p *Preflight) Good() bool {
	return len(p.Nodes) > 0 && !slices.ContainsFunc(p.Nodes, func(n preflightNode) bool { return n.Reason != "" })
}

// Print implements term.Report.
func (p *Preflight) Print(page *term.Page) {
	refused := 0
	page.Row("NODE", "INSTANCE", "WOULD BE", "NAMES OR REASON")
	for _, n := range p.Nodes {
		if n.Reason == "" {
			page.Row(n.Name, n.InstanceID, "issued", strings.Join(n.Names, " "))
		} else {
			refused++
			page.Row(n.Name, cmp.Or(n.InstanceID, "-"), "refused", string(n.Reason)+": "+n.Message)
		}
	}
	for _, what := range p.NotChecked {
		page.Linef("Not checked: %s.", what)
	}
	page.Verdictf(p.Good(), "%d of %d would be refused.", refused, len(p.Nodes))
}
