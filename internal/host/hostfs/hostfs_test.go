package hostfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func newRoot(t *testing.T) Root {
	dir := t.TempDir()
	check(t,
		os.MkdirAll(dir+"/usr/lib", 0o755),
		os.WriteFile(dir+"/usr/lib/file", []byte("content"), 0o600),
		os.WriteFile(dir+"/large", make([]byte, int64(bounded.Small)+1), 0o600),
		syscall.Mkfifo(dir+"/pipe", 0o600),
		os.Symlink("usr/lib", dir+"/lib"),
		os.Symlink("/lib/file", dir+"/usr/absolute"),
		os.Symlink("../../../../usr/lib/file", dir+"/usr/climbing"),
		os.Symlink("/usr/new", dir+"/dangling"),
		os.Symlink("/loop", dir+"/loop"),
	)
	return Root(dir)
}

func TestResolveStaysInside(t *testing.T) {
	root := newRoot(t)
	for path, want := range map[string]string{
		"":                     "",
		"/..":                  "",
		"lib//./file":          "usr/lib/file",
		"/usr/absolute":        "usr/lib/file",
		"/usr/climbing":        "usr/lib/file",
		"/lib/../absolute":     "usr/lib/file",
		"/missing/../lib/file": "usr/lib/file",
		"/dangling":            "usr/new",
		"/lib/new/file":        "usr/lib/new/file",
	} {
		if got, err := root.Resolve(path); err != nil || got != filepath.Join(string(root), want) {
			t.Errorf("Resolve(%q) = %q, %v; want %q under the root", path, got, err, want)
		}
	}
}

func TestReadFileErrorsNameTheHostPath(t *testing.T) {
	root := newRoot(t)
	for path, want := range map[string]error{
		"/missing": fs.ErrNotExist, "/dangling": fs.ErrNotExist, "/loop": syscall.ELOOP, "/lib/file/x": syscall.ENOTDIR,
		"/usr": bounded.ErrNotRegular, "/pipe": bounded.ErrNotRegular, "/large": bounded.ErrTooLarge,
	} {
		_, err := root.ReadFile(path)
		if !errors.Is(err, want) || !strings.HasPrefix(err.Error(), "read "+path+": ") || strings.Contains(err.Error(), string(root)) {
			t.Errorf("ReadFile(%q) = %v, want %v", path, err, want)
		}
	}
}

func TestReadThroughLinkedRoot(t *testing.T) {
	link := filepath.Join(t.TempDir(), "host")
	check(t, os.Symlink(string(newRoot(t)), link))
	root := Root(link)
	if data, err := root.ReadFile("/usr/absolute"); err != nil || string(data) != "content" {
		t.Errorf("ReadFile = %q, %v", data, err)
	}
	if entries, err := root.ReadDir("/lib"); err != nil || len(entries) != 1 {
		t.Errorf("ReadDir = %v, %v", entries, err)
	}
	if _, err := root.ReadDir("/missing"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("ReadDir = %v", err)
	}
	if !root.Exists("/lib/file") || root.Exists("/dangling") || root.Exists("/loop") {
		t.Error("Exists does not follow links")
	}
}
