package rpc

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const domain, requestIDKey = "kubelet-ca", "requestID"

// codeOf returns the gRPC code that has this name.
func codeOf(name refusal.Code) codes.Code {
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		if code.String() == string(name) {
			return code
		}
	}
	return codes.Internal
}

// RefusalStatus returns a refusal as a gRPC error.
func RefusalStatus(e *refusal.Error, requestID string) error {
	details := []protoadapt.MessageV1{&errdetails.ErrorInfo{
		Domain: domain, Reason: string(e.Reason), Metadata: map[string]string{requestIDKey: requestID},
	}}
	if e.Retry > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(e.Retry)})
	}
	if e.Attachment != nil {
		details = append(details, e.Attachment)
	}
	plain := status.New(codeOf(e.Code), e.Message())
	detailed, err := plain.WithDetails(details...)
	if err != nil {
		return plain.Err()
	}
	return detailed.Err()
}

// A Refusal is a refusal as a gRPC client sees it.
type Refusal struct {
	Reason    refusal.Reason
	Message   string
	RequestID string
	Retry     time.Duration
}

// RefusalIn decodes the refusal in a gRPC error, if there is one.
func RefusalIn(err error) (Refusal, bool) {
	st := status.Convert(err)
	got := Refusal{Message: text.Printable(st.Message())}
	for _, detail := range st.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == domain {
				got.Reason = refusal.Reason(text.Printable(detail.GetReason()))
				got.RequestID = text.Printable(detail.GetMetadata()[requestIDKey])
			}
		case *errdetails.RetryInfo:
			got.Retry = detail.GetRetryDelay().AsDuration()
		}
	}
	return got, got.Reason != ""
}

// AttachedPlan returns the plan in a GATE_CLOSED refusal, or nil.
func AttachedPlan(err error) *pb.Plan {
	for _, detail := range status.Convert(err).Details() {
		if plan, ok := detail.(*pb.Plan); ok {
			return plan
		}
	}
	return nil
}

// Explain puts a failed call in words for a person. Any other error passes through.
func Explain(err error) error {
	if got, ok := RefusalIn(err); ok {
		return errors.New(string(got.Reason) + ": " + got.Message)
	}
	if st, ok := status.FromError(err); ok && err != nil {
		return fmt.Errorf("the call to the server failed (%s): %s", st.Code(), st.Message())
	}
	return err
}
