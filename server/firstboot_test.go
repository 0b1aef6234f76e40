package server_test

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
)

// A control plane must be able to boot from nothing, and the auditor must be able to see that it did.
func TestAKeyProofThatCouldNotBeAskedForIsAudited(t *testing.T) {
	bed := testbed.New(t).Start()
	bed.MustIssue(bed.Launch())
	expect.OK(t, expect.Contains(bed.Audit(), `"keyCheck":"kubernetes-never-reached"`))
}
