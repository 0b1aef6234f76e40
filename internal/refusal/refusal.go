// Package refusal is the one table of ways to say no. gRPC details, CSR
// conditions, metric labels and audit records all take their words from it.
//
// To add a refusal, give it a Reason and a row in table.go, and run `make generate`.
package refusal

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/text"
)

// maxDetail bounds a detail, which may quote the caller.
const maxDetail = 1024

// An Error is a refusal. Its detail goes to the caller, and its cause only to the log.
type Error struct {
	Entry
	Detail string
	Cause  error
	// InstanceID and Node are for the audit log, where an instance was found and is itself what is refused.
	InstanceID, Node string
	// Attachment, if set, joins the gRPC details.
	Attachment Message
}

// A Message is a protobuf message. Naming its methods keeps protobuf out of this package, and so out of policy.
type Message interface {
	Reset()
	String() string
	ProtoMessage()
}

// New returns a refusal whose detail is a sentence without its full stop.
func New(reason Reason, format string, args ...any) *Error {
	entry := Entry{Reason: reason, Code: internal}
	for _, row := range table {
		if row.Reason == reason {
			entry = row
		}
	}
	return &Error{Entry: entry, Detail: text.Clip(text.Printable(fmt.Sprintf(format, args...)), maxDetail)}
}

// Because sets the private cause.
func (e *Error) Because(cause error) *Error {
	e.Cause = cause
	return e
}

// After replaces the table's delay.
func (e *Error) After(delay time.Duration) *Error {
	e.Retry = delay
	return e
}

// Advise replaces the table's advice with some for the case at hand. It ignores empty advice.
func (e *Error) Advise(advice string) *Error {
	e.Advice = cmp.Or(advice, e.Advice)
	return e
}

// Message is all that the caller is told.
func (e *Error) Message() string { return e.Detail + ". " + e.Advice }

func (e *Error) Error() string { return string(e.Reason) + ": " + e.Message() }

func (e *Error) Unwrap() error { return e.Cause }

// From returns the refusal in err. Any other error becomes an internal one, so its text stays private.
func From(err error) *Error {
	if refused, ok := errors.AsType[*Error](err); ok {
		return refused
	}
	return New(Internal, "the server failed").Because(err)
}

// ReasonOf returns the reason of the refusal in err, or "".
func ReasonOf(err error) Reason {
	if refused, ok := errors.AsType[*Error](err); ok {
		return refused.Reason
	}
	return ""
}
