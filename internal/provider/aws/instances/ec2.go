package instances

import (
	"context"
	"errors"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/awsconf"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
)

const (
	callTimeout = 10 * time.Second
	// maxPages ends a reply whose tokens never do.
	maxPages = 250
)

func newClient(config aws.Config) *ec2.Client {
	return ec2.NewFromConfig(config, func(o *ec2.Options) {
		// The SDK's retries would spend the quota outside our pacing. Callers retry instead.
		o.Retryer = aws.NopRetryer{}
		o.HTTPClient = awsconf.Client{Transport: awsconf.Transport(config)}
	})
}

// describe reads every page of one filter. The caller has paid the pacer for the first.
func (f *Finder) describe(ctx context.Context, filter membership.Filter, values []string) ([]membership.Instance, error) {
	input := &ec2.DescribeInstancesInput{
		Filters:    []types.Filter{{Name: aws.String(string(filter)), Values: values}},
		MaxResults: aws.Int32(1000),
	}
	var found []membership.Instance
	for range maxPages {
		page, err := f.page(ctx, input)
		f.observe(err)
		if err != nil {
			return nil, err
		}
		for _, reservation := range page.Reservations {
			for i := range reservation.Instances {
				found = append(found, fromEC2(aws.ToString(reservation.OwnerId), &reservation.Instances[i]))
			}
		}
		if aws.ToString(page.NextToken) == "" {
			return found, nil
		}
		input.NextToken = page.NextToken
		if err := f.pacer.Wait(ctx); err != nil {
			return nil, err
		}
	}
	return nil, errors.New("EC2's pages do not end")
}

func (f *Finder) page(ctx context.Context, input *ec2.DescribeInstancesInput) (*ec2.DescribeInstancesOutput, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	page, err := f.client.DescribeInstances(ctx, input)
	// The SDK decodes an empty or foreign body as success, which would read as "no such instance".
	if err == nil && page.Reservations == nil {
		return nil, errors.New("the reply is not a DescribeInstances response")
	}
	return page, err
}
