package spool

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestAReaderThatStopsCostsLinesAndNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, pipe := io.Pipe()
		w, line, started := New(pipe), strings.Repeat("a", 1023)+"\n", time.Now()
		const lines = 3000
		for range lines {
			testpki.Must(io.WriteString(w, line))
		}
		w.Close()
		expect.Equal(t, time.Since(started), patience+lastChance)

		var got expect.Buffer
		go func() { _, _ = io.Copy(&got, reader) }()
		synctest.Wait()
		kept := strings.Count(got.String(), line)
		expect.Equal(t, kept, 1+capacity/len(line))
		expect.Equal(t, w.Dropped(), uint64(lines-kept))

		testpki.Must(io.WriteString(w, "at once\n"))
		expect.OK(t, expect.Contains(got.String(), "at once"))
		expect.OK(t, reader.Close())
		testpki.Must(io.WriteString(w, line))
		expect.Equal(t, w.Dropped(), uint64(lines-kept+1))
	})
}
