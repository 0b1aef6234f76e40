package csr

import (
	"context"
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

type world struct {
	Pipeline
	factsErr error
}

func (w world) Facts(context.Context) (*keyset.Snapshot, *policy.Facts, error) {
	return nil, &policy.Facts{Now: time.Now()}, w.factsErr
}

func TestNoRequestIsDecidedWithoutTheOperatorsOrders(t *testing.T) {
	_, noKeyset := new(keyset.Keeper).Require()
	c := &Controller{Pipeline: world{factsErr: noKeyset}, Policy: &policy.Policy{}, Takeovers: &Takeovers{}}
	_, err := c.decide(t.Context(), &certsv1.CertificateSigningRequest{}, audit.Begin(audit.CSRAPI))
	expect.Error(t, err, "no keyset yet")
}
