// Package stsproof is an instance's proof of its IAM identity: a signed call to STS, which the agent never sends.
// Agent and server build the signed bytes from this one definition. Old agents keep signing it, so it must never change.
package stsproof

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const (
	// Body is the body of the signed call.
	Body = "Action=GetCallerIdentity&Version=2011-06-15"

	// GlobalHost is the one endpoint that is in no region.
	GlobalHost = "sts.amazonaws.com"

	clusterHeader = "X-Kubelet-Ca-Cluster"
	csrHeader     = "X-Kubelet-Ca-Csr-Sha256"
	dateFormat    = "20060102T150405Z"
	maxTokenSize  = 8 << 10
)

// None of these admits a character that could end a header or a field within one.
var (
	hostPattern   = regexp.MustCompile(`^[a-zA-Z0-9.:\[\]-]{1,255}$`)
	keyIDPattern  = regexp.MustCompile(`^\w{1,128}$`)
	regionPattern = regexp.MustCompile(`^[a-z0-9-]{1,32}$`)
)

// A Binding is what a proof is good for: one cluster and one CSR.
type Binding struct {
	Cluster string
	CSR     []byte
}

func (b Binding) header() http.Header {
	sum := sha256.Sum256(b.CSR)
	return http.Header{
		"Content-Type": {"application/x-www-form-urlencoded; charset=utf-8"},
		clusterHeader:  {b.Cluster},
		csrHeader:      {hex.EncodeToString(sum[:])},
	}
}

// Endpoint returns the STS endpoint that the SDK's settings choose, and the region to sign for there.
func Endpoint(ctx context.Context, config aws.Config) (_ url.URL, region string, _ error) {
	options := sts.NewFromConfig(config).Options()
	endpoint, err := options.EndpointResolverV2.ResolveEndpoint(ctx, sts.EndpointParameters{
		Region:   &options.Region,
		Endpoint: options.BaseEndpoint,
		// An endpoint that is named outright stands, whatever these say.
		UseFIPS:      aws.Bool(options.BaseEndpoint == nil && options.EndpointOptions.UseFIPSEndpoint == aws.FIPSEndpointStateEnabled),
		UseDualStack: aws.Bool(options.BaseEndpoint == nil && options.EndpointOptions.UseDualStackEndpoint == aws.DualStackEndpointStateEnabled),
	})
	if err != nil {
		return url.URL{}, "", fmt.Errorf("no STS endpoint: %w", err)
	}
	if endpoint.URI.Host == GlobalHost {
		return endpoint.URI, "us-east-1", nil
	}
	return endpoint.URI, options.Region, nil
}

// Sign signs the GetCallerIdentity call for b, and sends nothing.
func Sign(ctx context.Context, creds aws.Credentials, host, region string, b Binding, now time.Time) (*pb.IdentityProof, error) {
	now = now.UTC().Truncate(time.Second)
	request := &http.Request{
		Method: http.MethodPost,
		URL:    &url.URL{Scheme: "https", Host: host, Path: "/"},
		Header: b.header(),
	}
	bodySum := sha256.Sum256([]byte(Body))
	if err := v4.NewSigner().SignHTTP(ctx, creds, request, hex.EncodeToString(bodySum[:]), "sts", region, now); err != nil {
		return nil, fmt.Errorf("signing the identity proof: %w", err)
	}
	signed := request.Header.Get("Authorization")
	_, digits, _ := strings.Cut(signed, "Signature=")
	signature, err := hex.DecodeString(digits)
	p := &pb.IdentityProof{
		StsHost:      strings.TrimSuffix(host, ":443"), // as the signer does
		AccessKeyId:  creds.AccessKeyID,
		Region:       region,
		SignedAt:     timestamppb.New(now),
		SessionToken: creds.SessionToken,
		Signature:    signature,
	}
	if err != nil || authorization(p) != signed {
		return nil, errors.New("the AWS SDK signed other headers than the server will send")
	}
	return p, nil
}

// Validate checks the form of each part. Its errors never quote the proof.
func Validate(p *pb.IdentityProof) error {
	token := p.GetSessionToken()
	switch {
	case p == nil:
		return errors.New("the identity proof is missing")
	case !hostPattern.MatchString(p.GetStsHost()):
		return errors.New("the proof's sts_host is not a host name")
	case !keyIDPattern.MatchString(p.GetAccessKeyId()):
		return errors.New("the proof's access_key_id is malformed")
	case !regionPattern.MatchString(p.GetRegion()):
		return errors.New("the proof's region is malformed")
	case !p.GetSignedAt().IsValid():
		return errors.New("the proof's signed_at is missing or malformed")
	case len(token) > maxTokenSize || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }):
		return errors.New("the proof's session_token is malformed or over 8 KiB")
	case len(p.GetSignature()) != sha256.Size:
		return errors.New("the proof's signature is not 32 bytes")
	}
	return nil
}

// Header returns the headers of the one call that a valid p may have signed.
func Header(p *pb.IdentityProof, b Binding) http.Header {
	header := b.header()
	header.Set("X-Amz-Date", p.GetSignedAt().AsTime().Format(dateFormat))
	if token := p.GetSessionToken(); token != "" {
		header.Set("X-Amz-Security-Token", token)
	}
	header.Set("Authorization", authorization(p))
	return header
}

// authorization always lists both binding headers, so a caller cannot leave them unsigned.
func authorization(p *pb.IdentityProof) string {
	token := ""
	if p.GetSessionToken() != "" {
		token = "x-amz-security-token;"
	}
	return fmt.Sprintf("AWS4-HMAC-SHA256 Credential=%s/%s/%s/sts/aws4_request, "+
		"SignedHeaders=content-type;host;x-amz-date;%sx-kubelet-ca-cluster;x-kubelet-ca-csr-sha256, Signature=%x",
		p.GetAccessKeyId(), p.GetSignedAt().AsTime().Format("20060102"), p.GetRegion(), token, p.GetSignature())
}
