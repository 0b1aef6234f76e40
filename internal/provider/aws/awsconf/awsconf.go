// Package awsconf loads the AWS SDK's settings as every binary needs them.
package awsconf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/smithy-go/logging"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// Load follows the SDK's usual chain, and takes the region from the instance metadata service last.
func Load(ctx context.Context) (aws.Config, error) {
	loaded, err := load(ctx, config.WithEC2IMDSRegion())
	if err != nil {
		return loaded, fmt.Errorf("loading the AWS settings (off EC2, set AWS_REGION): %w", err)
	}
	if loaded.Region == "" {
		return loaded, errors.New("no AWS region: set AWS_REGION")
	}
	return loaded, nil
}

// LoadOffline is Load without the metadata service, so it calls nothing and the region may be empty.
func LoadOffline(ctx context.Context) (aws.Config, error) {
	loaded, err := load(ctx)
	if err != nil {
		return loaded, fmt.Errorf("loading the AWS settings: %w", err)
	}
	return loaded, nil
}

func load(ctx context.Context, options ...func(*config.LoadOptions) error) (aws.Config, error) {
	if err := bounded.VetAll(
		cmp.Or(os.Getenv("AWS_CONFIG_FILE"), config.DefaultSharedConfigFilename()),
		cmp.Or(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), config.DefaultSharedCredentialsFilename()),
		os.Getenv("AWS_CA_BUNDLE"), os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE"), os.Getenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
	); err != nil {
		return aws.Config{}, err
	}
	return config.LoadDefaultConfig(ctx, append(options, config.WithLogger(logging.Nop{}))...)
}

// Transport returns a new transport with the proxy, CA bundle and time-outs of c.
func Transport(c aws.Config) *http.Transport {
	if client, ok := c.HTTPClient.(*awshttp.BuildableClient); ok {
		return client.GetTransport()
	}
	return awshttp.NewBuildableClient().GetTransport()
}

// Client is an HTTP client for SDK clients whose retries are off.
type Client struct{ Transport http.RoundTripper }

// Do hides the body's WriteTo. The SDK closes a body as soon as the reply
// begins, and WriteTo then fails, which makes net/http drop the connection mid-reply.
func (c Client) Do(request *http.Request) (*http.Response, error) {
	if request.Body != nil && request.Body != http.NoBody {
		request.Body = struct{ io.ReadCloser }{request.Body}
	}
	return c.Transport.RoundTrip(request)
}

// Throttled reports whether AWS refused a call for its quota.
func Throttled(err error) bool {
	return retry.IsErrorThrottles(retry.DefaultThrottles).IsErrorThrottle(err).Bool()
}
