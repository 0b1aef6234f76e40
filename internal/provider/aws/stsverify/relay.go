package stsverify

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/aws/smithy-go/middleware"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/stsproof"
)

// maxReply is many times the size of a real answer.
const maxReply = 16 << 10

var errConnection = errors.New("the connection failed")

// A relay stands where the SDK expects its HTTP client. In place of the SDK's
// request it sends the one that the node must have signed, which the server
// built. No URL, header or body of a caller's is ever forwarded.
type relay struct {
	client    *http.Client
	url, host string
	header    http.Header
	// date, if set, gets the time that the reply gives.
	date *time.Time
}

// onlyDecode leaves out the SDK's steps that address, sign and retry its own request, since the relay sends another.
func onlyDecode(stack *middleware.Stack) error {
	stack.Build.Clear()
	stack.Finalize.Clear()
	return nil
}

func (r relay) Do(sdk *http.Request) (*http.Response, error) {
	request, err := http.NewRequestWithContext(sdk.Context(), http.MethodPost, r.url, strings.NewReader(stsproof.Body))
	if err != nil {
		return nil, err
	}
	request.Host, request.Header = r.host, r.header
	response, err := r.client.Do(request)
	if err != nil {
		if errors.Is(err, context.DeadlineExceeded) {
			return nil, err
		}
		return nil, fmt.Errorf("%w: %w", errConnection, err)
	}
	if r.date != nil {
		*r.date, _ = http.ParseTime(response.Header.Get("Date"))
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReply+1))
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return nil, err
	}
	switch status := response.StatusCode; {
	case len(body) > maxReply:
		return nil, fmt.Errorf("the reply is over %d bytes", maxReply)
	case status != http.StatusOK && status < http.StatusBadRequest:
		return nil, fmt.Errorf("the reply has HTTP status %d; redirects are not followed", status)
	case status == http.StatusOK && rootElement(body) != "GetCallerIdentityResponse":
		// The SDK looks only for the inner element, which another action's reply could be made to hold.
		return nil, errors.New("the reply is not a GetCallerIdentity response")
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, nil
}

func rootElement(document []byte) string {
	for decoder := xml.NewDecoder(bytes.NewReader(document)); ; {
		token, err := decoder.Token()
		if err != nil {
			return ""
		}
		if start, ok := token.(xml.StartElement); ok {
			return start.Name.Local
		}
	}
}
