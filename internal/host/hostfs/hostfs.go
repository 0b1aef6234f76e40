// Package hostfs reads a host's file system, whether it is the live one, a
// mount of it in a container, or a copy.
package hostfs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// MaxFileSize is the most that ReadFile returns: far more than any
// configuration or bundle, and little enough for a small node.
const MaxFileSize = 8 << 20

// Errors that ReadFile wraps.
var (
	ErrNotRegular = errors.New("not a regular file")
	ErrTooLarge   = fmt.Errorf("larger than %d MiB", MaxFileSize>>20)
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

// ReadFile returns the content of a regular file of at most MaxFileSize bytes.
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
	// Look first: opening a pipe blocks, and opening a device may act on it.
	if info, err := os.Stat(resolved); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, ErrNotRegular
	}
	file, err := os.Open(resolved)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	// Files in /proc report no size, so count what arrives.
	data, err := io.ReadAll(io.LimitReader(file, MaxFileSize+1))
	if len(data) > MaxFileSize {
		return nil, ErrTooLarge
	}
	return data, err
}

// ReadDir returns a directory's entries, sorted by name.
func (r Root) ReadDir(path string) ([]fs.DirEntry, error) {
	resolved, err := r.resolve(path)
	if err != nil {
		return nil, pathError("list", path, err)
	}
	entries, err := os.ReadDir(resolved)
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
