//go:build e2e

// Package hosts follows the manual on hosts that boot systemd and run real Pods.
// The hosts get only what `make dist` built, and the files under deploy that the manual links to.
package hosts

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/test/vpc"
)

func TestMain(m *testing.M) { vpc.Main(m) }
