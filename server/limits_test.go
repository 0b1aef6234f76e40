package server_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

func TestJunkThatHangsUpIsStillKnownAsJunk(t *testing.T) {
	bed := testbed.New(t)
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	withSTS(t, bed, func(w http.ResponseWriter, r *http.Request) {
		hangUp()
		time.Sleep(200 * time.Millisecond) // STS's latency
		bed.AWS.ServeHTTP(w, r)
	})
	junk := newCall(bed, bed.Start().Launch())
	junk.creds.SecretAccessKey = "junk"
	_, err := pb.NewNodeServiceClient(dial(t, bed)).Issue(ctx, junk.request(t))
	expect.Equal(t, status.Code(err), codes.Canceled)
	expect.Eventually(t, func() error { return expect.Contains(bed.Audit(), string(refusal.ProofRejected)) })
}

func TestAHungSTSIsGivenUpOn(t *testing.T) {
	t.Parallel()
	bed := testbed.New(t).Start()
	node := bed.Launch()
	bed.MustIssue(node)
	bed.AWS.Set(awssim.STS, awssim.Behavior{Fault: awssim.Hang})
	wantRefusal(t, newCall(bed, node).send(t), refusal.STSUnavailable)
	bed.AWS.Set(awssim.STS, awssim.Behavior{})
	bed.MustIssue(node)
}

func TestAStreamCarriesFewRequests(t *testing.T) {
	stream := testpki.Must(reflectionpb.NewServerReflectionClient(dial(t, testbed.New(t).Start())).ServerReflectionInfo(t.Context()))
	var err error
	answered := 0
	for ; answered < 100; answered++ {
		_ = stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}) // Recv has the cause
		if _, err = stream.Recv(); err != nil {
			break
		}
	}
	expect.Equal(t, answered, 32)
	expect.Equal(t, status.Code(err), codes.ResourceExhausted)
}
