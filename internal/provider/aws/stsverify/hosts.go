package stsverify

import (
	"context"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sts"
)

const globalHost = "sts.amazonaws.com"

// allowedHosts returns the hosts that a proof may be signed for. The server believes whatever
// they answer, so they are exact names: a pattern such as *.amazonaws.com includes S3 buckets.
func allowedHosts(ctx context.Context, region string, override *url.URL, extra []string) map[string]bool {
	hosts := map[string]bool{}
	for _, fips := range []bool{false, true} {
		for _, dualStack := range []bool{false, true} {
			endpoint, err := sts.NewDefaultEndpointResolverV2().ResolveEndpoint(ctx,
				sts.EndpointParameters{Region: aws.String(region), UseFIPS: aws.Bool(fips), UseDualStack: aws.Bool(dualStack)})
			if err == nil { // not every partition has every variant
				hosts[endpoint.URI.Host] = true
			}
		}
	}
	// GovCloud shares the commercial domain, but not the global endpoint.
	if hosts["sts."+region+".amazonaws.com"] && !strings.HasPrefix(region, "us-gov-") {
		hosts[globalHost] = true
	}
	if override != nil {
		hosts[strings.TrimSuffix(override.Host, ":443")] = true
	}
	for _, host := range extra {
		hosts[strings.TrimSuffix(strings.ToLower(host), ":443")] = true
	}
	return hosts
}
