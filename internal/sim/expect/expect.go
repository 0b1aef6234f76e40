// Package expect is the few assertions that the tests share.
package expect

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// Equal fails the test unless got and want are deeply equal.
func Equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s\n got %+v\nwant %+v%s", callerSource(), got, want, difference(got, want))
	}
}

// callerSource returns the line that called Equal, so that a failure says what was compared.
func callerSource() string {
	_, file, line, _ := runtime.Caller(2)
	// A test runs in its package's folder, and -trimpath hides the rest of the path.
	source, _ := os.ReadFile(filepath.Base(file))
	if lines := strings.Split(string(source), "\n"); line > 0 && line <= len(lines) {
		return strings.TrimSpace(lines[line-1])
	}
	return ""
}

// difference helps with values that are too long to compare by eye.
func difference[T any](got, want T) string {
	if len(fmt.Sprint(want)) < 60 {
		return ""
	}
	return "\n(-want +got)\n" + cmp.Diff(want, got, cmp.Exporter(func(reflect.Type) bool { return true }))
}

// Eventually polls until condition returns nil. Its last error explains a time-out.
func Eventually(t testing.TB, condition func() error) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for err := condition(); err != nil; err = condition() {
		if time.Now().After(deadline) {
			t.Fatalf("timed out: %v", err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// Contains is nil if got has every one of wants.
func Contains(got string, wants ...string) error {
	for _, want := range wants {
		if !strings.Contains(got, want) {
			return fmt.Errorf("%q is not in %q", want, got)
		}
	}
	return nil
}

// Error fails the test unless err says every one of wants.
func Error(t testing.TB, err error, wants ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error; want %q", wants)
	}
	OK(t, Contains(err.Error(), wants...))
}

// OK ends the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A Buffer is a writer that can be read while it is written.
type Buffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}

// True is nil if a condition holds, for Eventually.
func True(holds bool, wanted string) error {
	if holds {
		return nil
	}
	return fmt.Errorf("want %s", wanted)
}
