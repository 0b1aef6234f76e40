package awssim

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/sts"
)

func (f *fixture) whoAmI(ctx context.Context) error {
	_, err := sts.NewFromConfig(f.config(f.admin)).GetCallerIdentity(ctx, nil)
	return err
}

func TestErrorShapes(t *testing.T) {
	f := start(t)
	key, err := f.CreateKey(P256)
	check(t, err)
	forged := f.admin
	forged.SecretAccessKey = "wrong"
	expired := f.NewCredentials(Principal{Role: "old"})
	f.Expire(expired)
	denied := f.NewCredentials(Principal{Role: "weak", Denied: true})

	for _, tc := range []struct {
		creds         Credentials
		fault         Fault
		sts, ec2, kms string
	}{
		{f.admin, Healthy, "ok", "ok", "ok"},
		{forged, Healthy, "403 SignatureDoesNotMatch", "401 AuthFailure", "400 InvalidSignatureException"},
		{expired, Healthy, "403 ExpiredToken", "400 RequestExpired", "400 ExpiredTokenException"},
		{denied, Healthy, "ok", "403 UnauthorizedOperation", "400 AccessDeniedException"},
		{f.admin, Down, "503 ServiceUnavailable", "503 Unavailable", "503 ServiceUnavailableException"},
		{f.admin, Throttle, "400 Throttling", "503 RequestLimitExceeded", "400 ThrottlingException"},
		{f.admin, Garbage, "deserialization failed", "deserialization failed", "deserialization failed"},
	} {
		expect := func(err error, want string) {
			t.Helper()
			if got := outcome(err); !strings.Contains(got, want) || (err == nil) != (want == "ok") {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		for _, s := range []Service{STS, EC2, KMS} {
			f.Set(s, Behavior{Fault: tc.fault})
		}
		cfg := f.config(tc.creds)
		_, err = sts.NewFromConfig(cfg).GetCallerIdentity(t.Context(), nil)
		expect(err, tc.sts)
		_, err = ec2.NewFromConfig(cfg).DescribeInstances(t.Context(), nil)
		expect(err, tc.ec2)
		_, err = kms.NewFromConfig(cfg).GetPublicKey(t.Context(), &kms.GetPublicKeyInput{KeyId: &key})
		expect(err, tc.kms)
	}
	stats := f.Stats(EC2)
	equal(t, "stats", stats, Stats{Calls: 7, Throttled: 1, Rejected: 3, Connections: stats.Connections})
}

func TestConnectionsAreCounted(t *testing.T) {
	f := start(t)
	for range 2 {
		f.send(t, f.signed(t, nil))
		f.send(t, f.signed(t, nil))
		f.client.CloseIdleConnections()
	}
	equal(t, "STS", f.Stats(STS), Stats{Calls: 4, Connections: 2})
	equal(t, "EC2", f.Stats(EC2), Stats{})
}

func TestReset(t *testing.T) {
	f := start(t)
	f.Set(STS, Behavior{Fault: Reset})
	if err := f.whoAmI(t.Context()); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}

func TestHang(t *testing.T) {
	for name, release := range map[string]func(*fixture, context.CancelFunc){
		"healed":      func(f *fixture, _ context.CancelFunc) { f.Set(STS, Behavior{}) },
		"client left": func(_ *fixture, cancel context.CancelFunc) { cancel() },
		"closed":      func(f *fixture, _ context.CancelFunc) { f.endpoint.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			f.Set(STS, Behavior{Fault: Hang})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			done := make(chan error)
			go func() { done <- f.whoAmI(ctx) }()
			waitFor(t, "the call", func() bool { return f.Stats(STS).Calls == 1 })
			release(f, cancel)
			equal(t, "succeeded", <-done == nil, name == "healed")
		})
	}
}

func TestQuota(t *testing.T) {
	f := start(t)
	f.Set(STS, Quota(EC2))
	passed := func() (n int) {
		for n < 1000 && f.whoAmI(t.Context()) == nil {
			n++
		}
		return n
	}
	equal(t, "burst", passed(), 100)
	f.advance(time.Second)
	equal(t, "refill", passed(), 20)
	equal(t, "throttled", f.Stats(STS).Throttled, 2)
}

func TestFaultShareIsSeeded(t *testing.T) {
	f := start(t)
	failures := func(seed uint64) (pattern [40]bool) {
		f.Set(STS, Behavior{Fault: Down, FaultShare: 0.5, Seed: seed})
		for i := range pattern {
			pattern[i] = f.whoAmI(t.Context()) != nil
		}
		return pattern
	}
	first := failures(1)
	equal(t, "same seed", failures(1), first)
	equal(t, "another seed differs", failures(2) != first, true)
}

func TestLatency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGate()
		g.set(Behavior{Latency: time.Minute})
		began := time.Now()
		_, err := g.admit(t.Context(), connection{}, time.Now)
		check(t, err)
		equal(t, "delay", time.Since(began), time.Minute)
	})
}
