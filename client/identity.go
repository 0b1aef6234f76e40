package client

import (
	"context"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsproof"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const credentialsTimeout = 10 * time.Second

// prove signs, and does not send, the call by which STS will name this instance to the server.
func (c *Client) prove(ctx context.Context, csr []byte) (*pb.IdentityProof, error) {
	ctx, cancel := context.WithTimeout(ctx, credentialsTimeout)
	defer cancel()
	config := c.config.AWS
	if config.Region == "" {
		found, err := imds.NewFromConfig(config).GetRegion(ctx, nil)
		if err != nil {
			return nil, fmt.Errorf("no AWS region (off EC2, set AWS_REGION): %w", err)
		}
		config.Region = found.Region
	}
	creds, err := config.Credentials.Retrieve(ctx)
	if err != nil {
		return nil, fmt.Errorf("no AWS credentials (does the instance have a profile?): %w", err)
	}
	options := sts.NewFromConfig(config).Options()
	endpoint, err := options.EndpointResolverV2.ResolveEndpoint(ctx, sts.EndpointParameters{
		Region:       &options.Region,
		Endpoint:     options.BaseEndpoint,
		UseFIPS:      aws.Bool(options.EndpointOptions.UseFIPSEndpoint == aws.FIPSEndpointStateEnabled),
		UseDualStack: aws.Bool(options.EndpointOptions.UseDualStackEndpoint == aws.DualStackEndpointStateEnabled),
	})
	if err != nil {
		return nil, fmt.Errorf("no STS endpoint: %w", err)
	}
	region := options.Region
	if endpoint.URI.Host == "sts.amazonaws.com" {
		region = "us-east-1"
	}
	return stsproof.Sign(ctx, creds, endpoint.URI.Host, region, stsproof.Binding{Cluster: c.config.ClusterName, CSR: csr}, c.dialer.Now())
}
