// Package aws is the provider for EC2 instances. STS says who a caller is, EC2 is the inventory, and KMS can hold a CA's key.
package aws

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/awsconf"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/instances"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/kmskey"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsproof"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsverify"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

type awsProvider struct {
	inventory
	sdk aws.Config
	sts *stsverify.Verifier
}

// Opener returns how a server opens the provider for the account and region of sdk. Opening it calls nothing.
func Opener(sdk aws.Config) serverconfig.ProviderOpener {
	return func(ctx context.Context, c *serverconfig.Config, observe provider.Observer) (provider.Provider, error) {
		observer := func(service string) func(error) {
			return func(err error) { observe(service, outcomeOf(err)) }
		}
		verifier, err := stsverify.New(ctx, sdk, stsverify.Options{ExtraHosts: c.STS.ExtraHosts, Rate: c.Limits.STSRate, Observe: observer("sts")})
		return &awsProvider{
			inventory: newInventory(sdk, c, instances.Options{Rate: c.Limits.EC2Rate, Batch: c.Limits.EC2Batch, Observe: observer("ec2")}),
			sdk:       sdk, sts: verifier,
		}, err
	}
}

func outcomeOf(err error) provider.Outcome {
	switch reason := refusal.ReasonOf(err); {
	case err == nil:
		return provider.OK
	case awsconf.Throttled(err):
		return provider.Throttled
	case reason != "" && reason != refusal.STSUnavailable:
		return provider.Rejected
	}
	return provider.Failed
}

func (p *awsProvider) Screen(identity *pb.IdentityProof, now time.Time) (provider.Claim, error) {
	claim, err := p.sts.Screen(identity, now)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, cluster string, csr []byte) (machine.Caller, error) {
		arn, err := p.sts.Verify(ctx, claim, stsproof.Binding{Cluster: cluster, CSR: csr})
		if err != nil {
			return machine.Caller{}, err
		}
		session, err := p.rules.Admit(arn)
		return machine.Caller{Name: arn, MachineID: session.InstanceID()}, err
	}, nil
}

func (p *awsProvider) OpenKey(ctx context.Context, arn string) (crypto.Signer, error) {
	return kmskey.Open(ctx, p.sdk, arn)
}

func (p *awsProvider) CheckInventory(ctx context.Context) error {
	if err := p.ec2.Check(ctx); err != nil && !busy(err) {
		return fmt.Errorf("cannot call ec2:DescribeInstances: %w", cmp.Or(errors.Unwrap(err), err))
	}
	return nil
}

func (p *awsProvider) CheckVerifier(ctx context.Context) (time.Time, error) {
	now, err := p.sts.Check(ctx, p.sdk.Credentials)
	if err != nil && !busy(err) {
		return now, fmt.Errorf("cannot reach STS at %s: %w", p.sts.Host(), cmp.Or(errors.Unwrap(err), err))
	}
	return now, nil
}

// busy tells a service that works, and is at its quota, from one that does not. No other replica would do better.
func busy(err error) bool {
	return awsconf.Throttled(err) || refusal.ReasonOf(err) == refusal.Overloaded
}

func (p *awsProvider) Region() string { return p.sdk.Region }
