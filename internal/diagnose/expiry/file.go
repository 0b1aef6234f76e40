package expiry

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/kubeletca/kubelet-ca/internal/host/hostfs"
)

var (
	errKeyFile = errors.New("is named like a private key, so it was not opened")
	// keyName matches ca.key, ca-key.pem, ca.key.pem, key.pem and privkey1.pem.
	keyName = regexp.MustCompile(`(?i)\.key$|(^|[-_.])(priv(ate)?)?key\d*\.(pem|der)$`)
)

// A file is a host path, and the root that it is in.
type file struct {
	root hostfs.Root
	path string
}

// at returns the file that name means when it is written in f.
func (f file) at(name string) file {
	if !path.IsAbs(name) {
		name = path.Join(path.Dir(f.path), name)
	}
	return file{f.root, path.Clean(name)}
}

func (f file) child(name string) file { return file{f.root, path.Join(f.path, name)} }

// present reports whether f has a directory entry. A dangling link has one:
// it is the trace of a file that is gone.
func (f file) present() bool {
	dir, err := f.root.Resolve(path.Dir(f.path))
	if err != nil {
		return false
	}
	_, err = os.Lstat(filepath.Join(dir, path.Base(f.path)))
	return err == nil
}

// identity is the same for all the paths that lead to one file.
func (f file) identity() string {
	if resolved, err := f.root.Resolve(f.path); err == nil {
		return resolved
	}
	return filepath.Join(string(f.root), f.path)
}

func (f file) isDir() bool {
	resolved, err := f.root.Resolve(f.path)
	if err != nil {
		return false
	}
	info, err := os.Stat(resolved)
	return err == nil && info.IsDir()
}

// children returns the entries of a directory whose names match pattern, or none if it cannot be listed.
func (f file) children(pattern string) []file {
	entries, err := f.root.ReadDir(f.path)
	if err != nil {
		return nil
	}
	var found []file
	for _, e := range entries {
		if ok, err := path.Match(pattern, e.Name()); ok && err == nil {
			found = append(found, f.child(e.Name()))
		}
	}
	return found
}

// isKey judges by f's name, and by the name that links lead to.
func (f file) isKey() bool {
	return keyName.MatchString(path.Base(f.path)) || keyName.MatchString(filepath.Base(f.identity()))
}

// hasKey reports whether a key file lies beside f, named as kubeadm, kOps or cfssl would.
func (f file) hasKey() bool {
	stem := trimExtension(f.path)
	return slices.ContainsFunc([]string{stem + ".key", stem + "-key.pem", stem + ".key.pem"}, f.root.Exists)
}

// read returns an error that leaves the path for the caller to name.
func (f file) read() ([]byte, error) {
	if f.isKey() {
		return nil, errKeyFile
	}
	data, err := f.root.ReadFile(f.path)
	return data, withoutPath(err)
}

func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func trimExtension(name string) string { return strings.TrimSuffix(name, path.Ext(name)) }
