//go:build e2e

package faults

import (
	"os"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/cli/servercmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
)

const clockVariable = "LAB_CLOCK"

// TestMain also makes this program a server whose clock is off by the duration in a file. No namespace can move a Go program's wall clock.
func TestMain(m *testing.M) {
	file := os.Getenv(clockVariable)
	if file == "" {
		os.Exit(m.Run())
	}
	os.Exit(term.Main(servercmd.WithClock(func() time.Time {
		data, _ := os.ReadFile(file)
		offset, _ := time.ParseDuration(string(data))
		return time.Now().Add(offset)
	})))
}
