package aws

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/instances"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
)

// inventory asks EC2, and lets the membership rules judge what it says.
type inventory struct {
	rules *membership.Rules
	ec2   *instances.Finder
}

// NewInventory returns the inventory that a server with this config would have.
func NewInventory(sdk aws.Config, c *serverconfig.Config) machine.Inventory {
	return newInventory(sdk, c, instances.Options{})
}

func newInventory(sdk aws.Config, c *serverconfig.Config, o instances.Options) inventory {
	return inventory{rules: c.Membership(sdk.Region), ec2: instances.New(sdk, o)}
}

func (i inventory) ByCaller(ctx context.Context, caller machine.Caller) (*machine.Machine, error) {
	session, err := i.rules.Admit(caller.Name)
	if err != nil {
		return nil, err
	}
	found, err := i.ec2.Find(ctx, membership.ByID(session.InstanceID()))
	if err != nil {
		return nil, err
	}
	return i.rules.MemberFor(session, found)
}

func (i inventory) ByNodeName(ctx context.Context, node, idHint string) (*machine.Machine, error) {
	found, err := i.ec2.Find(ctx, i.queries(node, idHint)...)
	if err != nil {
		return nil, err
	}
	return i.rules.MemberNamed(node, found)
}

func (i inventory) queries(node, idHint string) []membership.Query {
	queries := i.rules.Queries(node)
	for n := range queries {
		if queries[n].ID == "" && membership.IsInstanceID(idHint) {
			queries[n].ID = idHint
		}
	}
	return queries
}

func (i inventory) Owns(node string) bool { return len(i.rules.Queries(node)) > 0 }

func (i inventory) PresenceOf(ctx context.Context, node, idHint string) machine.Presence {
	queries := i.queries(node, idHint)
	if idHint != "" {
		queries = append(queries, membership.ByID(idHint))
	}
	found, err := i.ec2.Find(ctx, queries...)
	if err != nil || len(queries) == 0 {
		return machine.Unknown
	}
	return membership.PresenceOf(found)
}
