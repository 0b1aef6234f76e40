package server_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// withSTS puts a handler of the test's in front of the simulator, for nodes' proofs alone.
func withSTS(t *testing.T, bed *testbed.Bed, handler http.HandlerFunc) {
	t.Helper()
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Kubelet-Ca-Cluster") != sandbox.Cluster {
			bed.AWS.ServeHTTP(w, r)
		} else {
			handler(w, r)
		}
	}))
	t.Cleanup(front.Close)
	bed.ServerAWS.BaseEndpoint = aws.String(front.URL)
}

func TestOnlyAPlainAnswerOfSTSIsBelieved(t *testing.T) {
	bed := testbed.New(t)
	node := bed.Launch()
	result := "<GetCallerIdentityResult><Arn>arn:aws:sts::111122223333:assumed-role/node/" + node.ID + "</Arn><Account>111122223333</Account></GetCallerIdentityResult>"
	genuine := "<GetCallerIdentityResponse>" + result + "</GetCallerIdentityResponse>"
	var followed atomic.Bool
	elsewhere := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		followed.Store(true)
		_, _ = io.WriteString(w, genuine)
	}))
	defer elsewhere.Close()

	type reply struct {
		status int
		body   string
	}
	var next atomic.Pointer[reply]
	withSTS(t, bed, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", elsewhere.URL)
		w.WriteHeader(next.Load().status)
		_, _ = io.WriteString(w, strings.ReplaceAll(next.Load().body, "TOKEN", r.Header.Get("X-Amz-Security-Token")))
	})
	bed.Start()
	for name, bad := range map[string]reply{
		"a redirect":               {http.StatusTemporaryRedirect, genuine},
		"an oversized reply":       {http.StatusOK, genuine + strings.Repeat(" ", 17<<10)},
		"another action's reply":   {http.StatusOK, "<AssumeRoleResponse>" + result + "</AssumeRoleResponse>"},
		"an account at odds":       {http.StatusOK, strings.Replace(genuine, "<Account>1", "<Account>9", 1)},
		"an empty reply":           {http.StatusOK, ""},
		"JSON":                     {http.StatusOK, `{"GetCallerIdentityResponse":{}}`},
		"an identity in an error":  {http.StatusInternalServerError, genuine},
		"an error that quotes all": {http.StatusBadRequest, "<ErrorResponse><Error><Code>TOKEN</Code><Message>TOKEN</Message></Error></ErrorResponse>"},
	} {
		t.Run(name, func(t *testing.T) {
			next.Store(&bad)
			expect.Equal(t, wantRefusal(t, newCall(bed, node).send(t), refusal.STSUnavailable).Retry > 0, true)
		})
	}
	expect.Equal(t, followed.Load(), false)
	expect.Equal(t, strings.Contains(bed.Log.String()+bed.Audit(), node.Credentials.SessionToken), false)
	next.Store(&reply{http.StatusOK, genuine})
	expect.OK(t, newCall(bed, node).send(t))
}

func TestThrottlingIsRetriedNotRefused(t *testing.T) {
	bed := testbed.New(t)
	var calls atomic.Int32
	withSTS(t, bed, func(w http.ResponseWriter, r *http.Request) {
		if calls.Add(1) > 4 {
			bed.AWS.ServeHTTP(w, r)
			return
		}
		w.WriteHeader(http.StatusBadRequest)
		_, _ = io.WriteString(w, "<ErrorResponse><Error><Code>Throttling</Code><Message>Rate exceeded</Message></Error></ErrorResponse>")
	})
	node := bed.Start().Launch()
	expect.Equal(t, wantRefusal(t, newCall(bed, node).send(t), refusal.STSUnavailable).Retry > 0, true)
	expect.OK(t, newCall(bed, node).send(t))
	expect.Equal(t, calls.Load(), 5)
}

func TestServerStartsWhileAWSIsDown(t *testing.T) {
	for _, tc := range []struct {
		service awssim.Service
		reason  refusal.Reason
	}{{awssim.STS, refusal.STSUnavailable}, {awssim.EC2, refusal.EC2Unavailable}} {
		for _, fault := range []awssim.Fault{awssim.Down, awssim.Reset, awssim.Garbage} {
			t.Run(fmt.Sprint(tc.service, fault), func(t *testing.T) {
				bed := testbed.New(t)
				bed.AWS.Set(tc.service, awssim.Behavior{Fault: fault})
				node := bed.Start().Launch()
				expect.Equal(t, wantRefusal(t, newCall(bed, node).send(t), tc.reason).Retry > 0, true)
				bed.AWS.Set(tc.service, awssim.Behavior{})
				bed.MustIssue(node)
			})
		}
	}
}

func TestSTSConnectionIsKeptAlive(t *testing.T) {
	bed := testbed.New(t)
	bed.NoChecks = true
	bed.Start()
	for range 20 {
		testpki.Must(bed.Issue(bed.Launch().Credentials, client.Request{}))
	}
	if connections := bed.AWS.Stats(awssim.STS).Connections; connections > 1 {
		t.Errorf("20 requests took %d connections", connections)
	}
}
