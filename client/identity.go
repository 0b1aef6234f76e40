package client

import (
	"context"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsproof"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const credentialsTimeout = 10 * time.Second

// prove signs, and does not send, the call by which STS will name this instance to the server.
// host is the STS host that the server has asked for, if it has.
func (c *Client) prove(ctx context.Context, csr []byte, host string) (*pb.IdentityProof, error) {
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
	endpoint, region, err := stsproof.Endpoint(ctx, config)
	if err != nil {
		return nil, err
	}
	if host != "" {
		endpoint.Host, region = host, config.Region
	}
	signed, err := stsproof.Sign(ctx, creds, endpoint.Host, region, stsproof.Binding{Cluster: c.config.ClusterName, CSR: csr}, c.dialer.Now())
	if err == nil {
		signed.CanSignAgain = host == ""
	}
	return signed, err
}
