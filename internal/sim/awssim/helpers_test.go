package awssim

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
)

// fixture is a running cloud whose clock moves only when told to.
type fixture struct {
	*Cloud
	endpoint *Endpoint
	client   *http.Client
	admin    Credentials
	elapsed  atomic.Int64
}

func start(tb testing.TB) *fixture {
	tb.Helper()
	f := &fixture{client: &http.Client{Transport: &http.Transport{}}}
	epoch := time.Now().UTC().Truncate(time.Second)
	f.Cloud = New(Options{Now: func() time.Time { return epoch.Add(time.Duration(f.elapsed.Load())) }})
	var err error
	f.endpoint, err = f.Start()
	check(tb, err)
	tb.Cleanup(f.endpoint.Close)
	f.admin = f.NewCredentials(Principal{Role: "admin", Session: "test"})
	return f
}

func (f *fixture) advance(d time.Duration) { f.elapsed.Add(int64(d)) }

// config is built by hand, so that no SDK default can reach past the simulator.
func (f *fixture) config(c Credentials) aws.Config {
	return aws.Config{
		Region:       f.region,
		BaseEndpoint: &f.endpoint.URL,
		Credentials:  credentials.NewStaticCredentialsProvider(c.AccessKeyID, c.SecretAccessKey, c.SessionToken),
		HTTPClient:   plainBodies{f.client},
		Retryer:      func() aws.Retryer { return aws.NopRetryer{} },
	}
}

// outcome reduces an SDK error to its status and code.
func outcome(err error) string {
	var api interface{ ErrorCode() string }
	var reply interface{ HTTPStatusCode() int }
	switch {
	case err == nil:
		return "ok"
	case errors.As(err, &api) && errors.As(err, &reply):
		return fmt.Sprintf("%d %s", reply.HTTPStatusCode(), api.ErrorCode())
	default:
		return err.Error()
	}
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	tick, deadline := time.Tick(time.Millisecond), time.After(30*time.Second)
	for !done() {
		select {
		case <-tick:
		case <-deadline:
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func addrs(values ...string) []netip.Addr {
	var list []netip.Addr
	for _, value := range values {
		list = append(list, netip.MustParseAddr(value))
	}
	return list
}

func nodeID(n int) string { return fmt.Sprintf("i-%017x", n) }

func (f *fixture) node(n int) Instance {
	ip := netip.AddrFrom4([4]byte{10, 0, byte(n >> 8 & 0xff), byte(n & 0xff)})
	return Instance{
		ID:             nodeID(n),
		Role:           "team/node",
		PrivateDNSName: f.PrivateDNSName(ip),
		Tags:           map[string]string{"Name": fmt.Sprint("node-", n)},
		Interfaces:     []Interface{{IPv4: []netip.Addr{ip}}},
	}
}

// multihomed has a public address, secondary addresses and an IPv6-only interface.
func (f *fixture) multihomed() Instance {
	in := f.node(1)
	in.PublicDNSName = "ec2-203-0-113-7.us-west-2.compute.amazonaws.com"
	in.Tags["odd"] = `<a & "b">`
	in.Interfaces = []Interface{
		{IPv4: addrs("10.0.0.1", "10.0.0.9"), IPv6: addrs("2001:db8::1"), PublicIP: netip.MustParseAddr("203.0.113.7")},
		{IPv6: addrs("2001:db8::2", "2001:db8::3"), AttachTime: f.now()},
	}
	return in
}

// plainBodies hides the request body's WriteTo. The SDK closes the body once
// the response begins, after which WriteTo fails; if net/http has yet to check
// for leftover bytes, it then drops the connection in mid-response. Only a
// server as quick as this one wins that race, and these tests do not retry.
type plainBodies struct{ client *http.Client }

func (p plainBodies) Do(r *http.Request) (*http.Response, error) {
	if r.Body != nil {
		r.Body = struct{ io.ReadCloser }{r.Body}
	}
	return p.client.Do(r)
}
