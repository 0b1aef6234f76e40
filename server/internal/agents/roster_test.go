package agents

import (
	"strconv"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
)

// A leaked CA key can check in under any number of names.
func TestTheRosterIsBounded(t *testing.T) {
	var roster Roster
	now := time.Now()
	for i := range maxAgents + 1 {
		roster.note(strconv.Itoa(i), replica.Agent{Seen: now.Unix()})
	}
	if got := len(roster.Agents(now)); got != maxAgents {
		t.Fatalf("the roster holds %d agents, and its limit is %d", got, maxAgents)
	}

	later := now.Add(forgetAfter + time.Minute)
	roster.note("0", replica.Agent{Seen: later.Unix()})
	if got := roster.Agents(later); len(got) != 1 || got["0"].Seen != later.Unix() {
		t.Errorf("a full roster should take a known agent's report and forget the silent ones, but it holds %d", len(got))
	}
}
