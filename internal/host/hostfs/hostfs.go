// Package hostfs reads a host's file system, whether it is the live one, a
// mount of it in a container, or a copy.
package hostfs

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// Root is the directory that holds a host's "/". The zero value is the live one.
//
// Its methods take host paths: those that a process on the host would use.
// A relative one starts at the host's "/". Errors name the host path.
type Root string

// Resolve returns the real location of a host path, with every link followed.
// Absolute links and ".." stay inside the root. The path need not exist.
//
// It is not proof against someone who swaps links while it runs.
func (r Root) Resolve(path string) (string, error) {
	resolved, err := r.resolve(path)
	if err != nil {
		return "", pathError("resolve", path, err)
	}
	return resolved, nil
}

func (r Root) resolve(path string) (string, error) {
	root, err := filepath.Abs(cmp.Or(string(r), "/"))
	if err != nil {
		return "", err
	}
	return securejoin.SecureJoin(root, path)
}

// ReadFile returns the content of a regular file, within the limits of package bounded.
func (r Root) ReadFile(path string) ([]byte, error) {
	data, err := r.readFile(path)
	if err != nil {
		return nil, pathError("read", path, err)
	}
	return data, nil
}

func (r Root) readFile(path string) ([]byte, error) {
	resolved, err := r.resolve(path)
	if err != nil {
		return nil, err
	}
	return bounded.ReadFile(resolved, bounded.Small)
}

// ReadDir returns a directory's entries, sorted by name.
func (r Root) ReadDir(path string) ([]fs.DirEntry, error) {
	resolved, err := r.resolve(path)
	if err != nil {
		return nil, pathError("list", path, err)
	}
	entries, err := bounded.Call(resolved, func() ([]fs.DirEntry, error) { return os.ReadDir(resolved) })
	if err != nil {
		return nil, pathError("list", path, err)
	}
	return entries, nil
}

// Exists reports whether path leads to something. A dangling link does not.
func (r Root) Exists(path string) bool {
	resolved, err := r.resolve(path)
	if err != nil {
		return false
	}
	_, err = os.Stat(resolved)
	return err == nil
}

// pathError puts the host path in place of the real one.
func pathError(op, path string, err error) error {
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}
