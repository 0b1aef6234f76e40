package awssim

import (
	"cmp"
	"fmt"
	"net/http"
)

// apiError is a refusal as AWS words it.
type apiError struct {
	status        int
	code, message string
}

func badRequest(code, format string, args ...any) *apiError {
	return &apiError{http.StatusBadRequest, code, fmt.Sprintf(format, args...)}
}

// cause is a failure that all services share but each names differently.
type cause int

const (
	unsigned cause = iota
	incomplete
	badSignature
	badTime
	badToken
	expiredToken
	throttled
	unavailable
)

const ec2AuthFailure = "AWS was not able to validate the provided access credentials"

// commonErrors leaves the message empty where the service gives the detail.
var commonErrors = map[Service]map[cause]apiError{
	STS: {
		unsigned:     {http.StatusForbidden, "MissingAuthenticationToken", ""},
		incomplete:   {http.StatusBadRequest, "IncompleteSignature", ""},
		badSignature: {http.StatusForbidden, "SignatureDoesNotMatch", ""},
		badTime:      {http.StatusForbidden, "SignatureDoesNotMatch", ""},
		badToken:     {http.StatusForbidden, "InvalidClientTokenId", ""},
		expiredToken: {http.StatusForbidden, "ExpiredToken", ""},
		throttled:    {http.StatusBadRequest, "Throttling", ""},
		unavailable:  {http.StatusServiceUnavailable, "ServiceUnavailable", ""},
	},
	EC2: {
		unsigned:     {http.StatusBadRequest, "MissingParameter", "The request must contain the parameter AWSAccessKeyId"},
		incomplete:   {http.StatusUnauthorized, "AuthFailure", ec2AuthFailure},
		badSignature: {http.StatusUnauthorized, "AuthFailure", ec2AuthFailure},
		badTime:      {http.StatusBadRequest, "RequestExpired", "Request has expired."},
		badToken:     {http.StatusUnauthorized, "AuthFailure", ec2AuthFailure},
		expiredToken: {http.StatusBadRequest, "RequestExpired", "Request has expired."},
		throttled:    {http.StatusServiceUnavailable, "RequestLimitExceeded", "Request limit exceeded."},
		unavailable:  {http.StatusServiceUnavailable, "Unavailable", ""},
	},
	KMS: {
		unsigned:     {http.StatusBadRequest, "MissingAuthenticationTokenException", ""},
		incomplete:   {http.StatusBadRequest, "IncompleteSignatureException", ""},
		badSignature: {http.StatusBadRequest, "InvalidSignatureException", ""},
		badTime:      {http.StatusBadRequest, "InvalidSignatureException", ""},
		badToken:     {http.StatusBadRequest, "UnrecognizedClientException", ""},
		expiredToken: {http.StatusBadRequest, "ExpiredTokenException", ""},
		throttled:    {http.StatusBadRequest, "ThrottlingException", ""},
		unavailable:  {http.StatusServiceUnavailable, "ServiceUnavailableException", ""},
	},
	IMDS: {
		throttled:   {status: http.StatusTooManyRequests},
		unavailable: {status: http.StatusServiceUnavailable},
	},
}

func commonError(s Service, why cause, detail string) *apiError {
	e := commonErrors[s][why]
	e.message = cmp.Or(e.message, detail)
	return &e
}

// isRejection excludes the two answers that only look like errors: a dry run
// that passed, and metadata that the instance lacks.
func (e *apiError) isRejection() bool {
	return e.status < http.StatusInternalServerError &&
		e.status != http.StatusPreconditionFailed && e.status != http.StatusNotFound
}

// fail renders e in the shape of the call's service.
func (call *call) fail(e *apiError) response {
	switch call.service {
	case STS:
		return stsError(call, e)
	case EC2:
		return ec2Error(call, e)
	case KMS:
		return jsonResponse(e.status, kmsContentType, map[string]string{"__type": e.code, "message": e.message})
	default:
		return response{e.status, "text/plain", []byte(cmp.Or(e.message, http.StatusText(e.status)))}
	}
}
