//go:build e2e

package vpc

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// watched are what systemd, a kubelet, kube-proxy or a network plugin changes on a machine that lets it.
var watched = []string{
	"/proc/self/mounts", "/proc/sys/vm/overcommit_memory", "/proc/sys/vm/panic_on_oom", "/proc/sys/vm/max_map_count",
	"/proc/sys/kernel/panic*", "/proc/sys/kernel/keys/*", "/proc/sys/kernel/hostname", "/proc/sys/kernel/core_pattern", "/proc/sys/kernel/pid_max",
	"/proc/sys/fs/file-max", "/proc/sys/fs/nr_open", "/proc/sys/fs/inotify/*",
	"/proc/sys/net/ipv4/conf/*/forwarding", "/proc/sys/net/ipv4/conf/all/route_localnet", "/proc/sys/net/bridge/*",
	"/proc/sys/net/netfilter/nf_conntrack_max", "/proc/sys/net/netfilter/nf_conntrack_buckets", "/proc/net/route",
}

func readWatched() map[string]string {
	values := map[string]string{}
	for _, pattern := range watched {
		paths, _ := filepath.Glob(pattern) // the patterns are well formed
		for _, path := range paths {
			data, _ := os.ReadFile(path) // one that cannot be read reads the same both times
			values[path] = string(data)
		}
	}
	return values
}

// watchMachine runs outside the namespaces. What it returns removes the test's cgroups, and checks that nothing else changed.
func watchMachine(t *testing.T) (check func()) {
	before := readWatched()
	groups, err := cgroupsOf(t)
	expect.OK(t, err)
	_ = groups.abandoned().remove() // the kernel refuses any that is in use
	return func() {
		after := readWatched()
		for path, was := range before {
			if now := after[path]; now != was {
				t.Errorf("this machine's %s changed from %q to %q", path, was, now)
			}
		}
		expect.Eventually(t, groups.remove)
	}
}
