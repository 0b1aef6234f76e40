package server_test

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestADeletedKeysetCacheIsWrittenAgain(t *testing.T) {
	t.Parallel()
	bed := testbed.New(t).Start()
	cache := filepath.Join(bed.Config.StateDir, "keyset-cache.json")
	want := testpki.Must(os.ReadFile(cache))
	for _, damage := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 9) }} {
		expect.OK(t, damage(cache))
		expect.Eventually(t, func() error {
			got, _ := os.ReadFile(cache)
			return expect.True(bytes.Equal(got, want), "the cache as it was")
		})
	}
}

func TestAStateDirectoryThatCannotBeUsedGivesTheTrueCause(t *testing.T) {
	pipe := func(path string) error { return syscall.Mkfifo(path, 0o600) }
	for name, tc := range map[string]struct {
		create func(string) error
		says   string
	}{
		"server.lock": {func(path string) error { return os.Mkdir(path, 0o700) }, "the state directory cannot be written"},
		"keyset.json": {pipe, "keyset.json: not a regular file"},
		"audit.jsonl": {pipe, "audit.jsonl: not a regular file"},
	} {
		bed := testbed.New(t)
		expect.OK(t, tc.create(filepath.Join(bed.Config.StateDir, name)))
		_, err := sandbox.StartServer(t.Context(), bed.Config, bed.Env)
		expect.Error(t, err, tc.says)
	}
}
