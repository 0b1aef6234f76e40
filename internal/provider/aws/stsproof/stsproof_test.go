package stsproof_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsproof"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func sample(t testing.TB) (*pb.IdentityProof, stsproof.Binding) {
	t.Helper()
	binding := stsproof.Binding{Cluster: "prod", CSR: []byte("csr")}
	creds := aws.Credentials{AccessKeyID: "ASIAEXAMPLE", SecretAccessKey: "secret", SessionToken: "token"}
	return testpki.Must(stsproof.Sign(t.Context(), creds, "sts.us-west-2.amazonaws.com", "us-west-2", binding, time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC))), binding
}

// Agents in old images go on signing this call, so it can never change.
func TestTheSignedCallIsFixed(t *testing.T) {
	expect.Equal(t, stsproof.Header(sample(t)), http.Header{
		"Authorization": {"AWS4-HMAC-SHA256 Credential=ASIAEXAMPLE/20260102/us-west-2/sts/aws4_request, " +
			"SignedHeaders=content-type;host;x-amz-date;x-amz-security-token;x-kubelet-ca-cluster;x-kubelet-ca-csr-sha256, " +
			"Signature=3f1662942839e9675450db615e26d01e9d8305c46343cb8e159ba599bdf2e88c"},
		"Content-Type":            {"application/x-www-form-urlencoded; charset=utf-8"},
		"X-Amz-Date":              {"20260102T030405Z"},
		"X-Amz-Security-Token":    {"token"},
		"X-Kubelet-Ca-Cluster":    {"prod"},
		"X-Kubelet-Ca-Csr-Sha256": {"c27338c453067b437471afbce792704d816112c6031bb996b62c698ea599ef80"},
	})
}

func FuzzIdentityProof(f *testing.F) {
	identity, binding := sample(f)
	f.Add(testpki.Must(proto.Marshal(&pb.IssueRequest{Identity: identity})))
	f.Fuzz(func(t *testing.T, data []byte) {
		var request pb.IssueRequest
		if proto.Unmarshal(data, &request) != nil || stsproof.Validate(request.GetIdentity()) != nil {
			return
		}
		header := stsproof.Header(request.GetIdentity(), binding)
		for name, values := range header {
			expect.Equal(t, name != "" && len(values) == 1 && httpguts.ValidHeaderFieldValue(values[0]), true)
		}
		authorization := header.Get("Authorization")
		expect.Equal(t, []int{strings.Count(authorization, ","), strings.Count(authorization, "="), strings.Count(authorization, "/")}, []int{2, 3, 4})
	})
}
