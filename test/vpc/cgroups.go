//go:build e2e

package vpc

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/test/lab"
)

const cgroupRoot, cgroupPrefix = "/sys/fs/cgroup", "kubelet-ca-"

// A hierarchy is one line of /proc/self/cgroup.
type hierarchy struct {
	// controllers is empty for the unified hierarchy.
	controllers, path string
}

// folder is where the hierarchy is mounted, under cgroupRoot.
func (h hierarchy) folder() string {
	if h.controllers == "" {
		return "unified"
	}
	return strings.TrimPrefix(h.controllers, "name=")
}

func ownHierarchies() ([]hierarchy, error) {
	data, err := os.ReadFile("/proc/self/cgroup")
	var all []hierarchy
	for line := range strings.Lines(string(data)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		all = append(all, hierarchy{controllers: fields[1], path: fields[2]})
	}
	if err == nil && !slices.ContainsFunc(all, func(h hierarchy) bool { return h.controllers == "memory" }) {
		err = errors.New("the test hosts need cgroup v1 controllers; boot this machine with systemd.unified_cgroup_hierarchy=0")
	}
	return all, err
}

// cgroups are one directory in each hierarchy.
type cgroups []string

// cgroupsOf returns a test's cgroups. They lie below the caller's own, so the caller's limits still hold.
func cgroupsOf(t *testing.T) (cgroups, error) {
	hierarchies, err := ownHierarchies()
	var dirs cgroups
	for _, h := range hierarchies {
		dirs = append(dirs, filepath.Join(cgroupRoot, h.folder(), h.path, cgroupPrefix+lab.RunID()+"-"+t.Name()))
	}
	return dirs, err
}

// abandoned returns the cgroups beside c whose run was interrupted before it could remove them.
func (c cgroups) abandoned() (left cgroups) {
	for _, dir := range c {
		others, _ := filepath.Glob(filepath.Join(filepath.Dir(dir), cgroupPrefix+"*-Test*")) // the pattern is well formed
		for _, other := range others {
			pid, _, _ := strings.Cut(strings.TrimPrefix(filepath.Base(other), cgroupPrefix), "-")
			if _, err := os.Stat("/proc/" + pid); errors.Is(err, fs.ErrNotExist) {
				left = append(left, other)
			}
		}
	}
	return left
}

func (c cgroups) below(name string) cgroups {
	var dirs cgroups
	for _, dir := range c {
		dirs = append(dirs, filepath.Join(dir, name))
	}
	return dirs
}

func (c cgroups) create() error {
	for _, dir := range c {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		// A new cpuset has no CPU and no memory, and takes no process until it has both.
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if inherited, err := os.ReadFile(filepath.Join(dir, "..", file)); err == nil {
				if err := errors.Join(os.WriteFile(filepath.Join(dir, file), inherited, 0), os.WriteFile(dir+"/cgroup.clone_children", []byte("1"), 0)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c cgroups) add(pid int) (err error) {
	for _, dir := range c {
		err = errors.Join(err, os.WriteFile(dir+"/cgroup.procs", []byte(strconv.Itoa(pid)), 0))
	}
	return err
}

// remove fails until the last process in them has ended.
func (c cgroups) remove() (err error) {
	for _, root := range c {
		var dirs []string
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil // one that is gone already needs no removing
		})
		for _, dir := range slices.Backward(dirs) {
			err = errors.Join(err, os.Remove(dir))
		}
	}
	return err
}
