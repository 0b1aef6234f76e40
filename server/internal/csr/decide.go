package csr

import (
	"context"
	"strings"
	"time"

	certsv1 "k8s.io/api/certificates/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

func apiRequestOf(request *certsv1.CertificateSigningRequest) *policy.APIRequest {
	asked := &policy.APIRequest{Username: request.Spec.Username, Groups: request.Spec.Groups, CSR: request.Spec.Request}
	for _, usage := range request.Spec.Usages {
		asked.Usages = append(asked.Usages, string(usage))
	}
	if seconds := request.Spec.ExpirationSeconds; seconds != nil {
		asked.Lifetime = time.Duration(*seconds) * time.Second
	}
	return asked
}

// recordOf begins the audit record of a request. The API server vouches for the requester's name.
func recordOf(request *certsv1.CertificateSigningRequest) *audit.Record {
	record := audit.Begin(audit.CSRAPI)
	record.Caller = request.Spec.Username
	record.Object = request.Name
	if apiRequestOf(request).ByNode() {
		record.Node = strings.TrimPrefix(request.Spec.Username, policy.NodePrefix)
	}
	return record
}

// decide gathers what policy needs. It asks the inventory afresh each time.
func (c *Controller) decide(ctx context.Context, request *certsv1.CertificateSigningRequest, record *audit.Record) (policy.Grant, error) {
	if err := c.Takeovers.settle(ctx, record.Node); err != nil {
		return policy.Grant{}, err
	}
	_, facts, err := c.Pipeline.Facts(ctx)
	if err != nil {
		return policy.Grant{}, err
	}
	// A server that signs gives a brief certificate then, but an approval cannot be made brief.
	if c.Keyless && facts.OrdersUnseen {
		return policy.Grant{}, refusal.New(refusal.KeysetUnavailable, "the server cannot see whether the node is denied")
	}
	if virtual, ok := c.Policy.VirtualKubeletFor(request.Spec.Username); ok {
		return c.decideVirtual(ctx, virtual, request, facts, record)
	}
	checked, err := policy.CheckNodeRequest(apiRequestOf(request))
	if err != nil {
		return policy.Grant{}, err
	}
	decision, err := c.Machines.Decide(ctx, c.Policy, checked, facts, c.Mode == serverconfig.Observe)
	record.MachineSource = decision.Source
	record.Identify(decision.Machine)
	if err == nil {
		err = policy.CheckOnlyNode(decision.Machine, checked.NodeName(), c.Nodes.LastKnown(decision.Machine))
	}
	if err != nil {
		return policy.Grant{}, err
	}
	return decision.Grant, nil
}
