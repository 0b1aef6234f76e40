package keyset_test

import (
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// An order can restart a kubelet, so it must reach only its nodes, once, and not all at a time.
func TestWhenANodeIsDue(t *testing.T) {
	now := time.Now()
	issued := now.Add(-30 * 24 * time.Hour)
	for what, tc := range map[string]struct {
		order *keyset.Reissue
		want  bool
	}{
		"for all":                    {&keyset.Reissue{StartedAt: now}, true},
		"that names it":              {&keyset.Reissue{StartedAt: now, Nodes: []string{"a"}}, true},
		"whose window has passed":    {&keyset.Reissue{StartedAt: now.Add(-time.Hour), Within: time.Hour}, true},
		"that is nil":                {nil, false},
		"for another node":           {&keyset.Reissue{StartedAt: now, Nodes: []string{"b"}}, false},
		"that was halted":            {&keyset.Reissue{StartedAt: now, Halted: "why"}, false},
		"before its turn":            {&keyset.Reissue{StartedAt: now, Within: time.Hour}, false},
		"that ended over a week ago": {&keyset.Reissue{StartedAt: now.Add(-8 * 24 * time.Hour)}, false},
		"older than its certificate": {&keyset.Reissue{StartedAt: issued.Add(-time.Hour), Within: 30 * 24 * time.Hour}, false},
	} {
		if got := tc.order.Due("a", issued, now); got != tc.want {
			t.Errorf("under an order %s, the node is due: %t, want %t", what, got, tc.want)
		}
	}
}
