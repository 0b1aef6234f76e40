package bundle_test

import (
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestAVerifierHasLoadedOnlyWhatWasWrittenBeforeItStarted(t *testing.T) {
	started := time.Unix(1000, 0)
	for what, tc := range map[string]struct {
		written, started time.Time
		want             bundle.Loading
	}{
		"written earlier":             {started.Add(-time.Millisecond), started, bundle.Loaded},
		"written in that second":      {started.Add(999 * time.Millisecond), started, bundle.Unknown},
		"written at that instant":     {started, started, bundle.Unknown},
		"written later":               {started.Add(time.Second), started, bundle.NotLoaded},
		"never written":               {time.Time{}, started, bundle.Unknown},
		"the verifier is not running": {started, time.Time{}, bundle.Unknown},
	} {
		t.Run(what, func(t *testing.T) {
			expect.Equal(t, bundle.Copy{WrittenAt: tc.written}.LoadedSince(tc.started), tc.want)
		})
	}
}
