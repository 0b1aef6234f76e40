package rotation

import (
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
)

func TestWhichUnreachableNodesHoldUpARetirement(t *testing.T) {
	promoted := time.Unix(1000, 0)
	started := func(after time.Duration) machine.Status {
		return machine.Status{Presence: machine.Exists, FirstStart: promoted.Add(after)}
	}
	for what, tc := range map[string]struct {
		status  machine.Status
		nodeAge time.Duration
		holdsUp bool
	}{
		"the inventory cannot say":         {machine.Status{}, time.Hour, true},
		"gone":                             {machine.Status{Presence: machine.Gone}, 0, false},
		"too new to be listed":             {machine.Status{Presence: machine.Unlisted}, time.Minute, true},
		"unlisted for long":                {machine.Status{Presence: machine.Unlisted}, time.Hour, false},
		"started before the promotion":     {started(-time.Hour), time.Hour, true},
		"started while replicas caught up": {started(time.Second), time.Hour, true},
		"started since":                    {started(time.Minute), time.Hour, false},
	} {
		if got := mayHoldOldCertificate(tc.status, tc.nodeAge, promoted); got != tc.holdsUp {
			t.Errorf("%s: the node holds up the retirement: %t, want %t", what, got, tc.holdsUp)
		}
	}
}
