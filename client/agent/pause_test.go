package agent

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestPausesDoubleUpToALimitThatFitsTheFailure(t *testing.T) {
	for failure, want := range map[error]string{
		notIssued{&client.Refusal{RetryAfter: time.Second}}: "[5s 10s 20s 40s 1m0s 1m0s]",
		notIssued{context.DeadlineExceeded}:                 "[5s 10s 20s 40s 1m0s 1m0s]",
		notIssued{&client.Refusal{}}:                        "[1m0s 2m0s 4m0s 8m0s 15m0s 15m0s]",
		syscall.EBUSY:                                       "[1m0s 2m0s 4m0s 8m0s 15m0s 15m0s]",
	} {
		pauses := []time.Duration{0}
		for i := range 6 {
			pauses = append(pauses, nextPause(pauses[i], time.Minute, failure))
		}
		expect.Equal(t, fmt.Sprint(pauses[1:]), want)
	}
}
