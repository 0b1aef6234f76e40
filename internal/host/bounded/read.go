// Package bounded is how every program reads a file: with a limit on its size, and on how long it may take.
//
// docs/performance.md states the limits.
package bounded

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"
)

// A Limit is the most bytes that a file may have.
type Limit int64

const (
	// Small is for configs, keys, certificates and backups. A system's whole root store takes a thirtieth of it.
	Small Limit = 8 << 20
	// Large is for files that grow with the fleet.
	Large Limit = 64 << 20
)

// Causes of a refusal to read a file.
var (
	ErrNotRegular = errors.New("not a regular file")
	ErrTooLarge   = errors.New("over the size limit")
)

const (
	// pipeTimeout leaves time to type a passphrase into the program at the other end.
	pipeTimeout = 30 * time.Second
	// writerWait is for a named pipe whose writer was started at the same moment.
	writerWait = 500 * time.Millisecond
)

// ReadFile returns the content of a regular file. Its errors are of the type *fs.PathError.
func ReadFile(path string, limit Limit) ([]byte, error) { return read(path, limit, false) }

// ReadInput is ReadFile for a file that a person named, which may also be a device, or a pipe that has a writer.
func ReadInput(path string, limit Limit) ([]byte, error) { return read(path, limit, true) }

// Vet is ReadFile for a file that a library is about to read with no limits. It returns nothing for one that
// cannot be opened, which the library reports, or for a shell's pipe, which can be read only once.
func Vet(path string) ([]byte, error) {
	data, err := ReadFile(path, Small)
	if errors.Is(err, ErrTooLarge) || errors.Is(err, syscall.ETIMEDOUT) || (errors.Is(err, ErrNotRegular) && !inherited(path) && path != os.DevNull) {
		return nil, err
	}
	return data, nil
}

// VetAll is Vet for files whose content is of no interest. A path may be empty.
func VetAll(paths ...string) error {
	for _, path := range paths {
		if _, err := Vet(path); err != nil {
			return err
		}
	}
	return nil
}

// inherited reports whether path names something that the program was started with, as `<(command)` does.
func inherited(path string) bool {
	return path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/self/fd/")
}

func read(path string, limit Limit, streams bool) ([]byte, error) {
	// Look first: opening a device may act on it.
	info, err := Call(path, func() (fs.FileInfo, error) { return os.Stat(path) })
	var data []byte
	switch {
	case err != nil:
	case info.Mode().IsRegular() && info.Size() > int64(limit):
		err = tooLarge(limit)
	case info.Mode().IsRegular():
		data, err = Call(path, func() ([]byte, error) { return readAll(path, limit, false) })
	case !streams || info.IsDir():
		err = ErrNotRegular
	default:
		named := info.Mode()&fs.ModeNamedPipe != 0 && !inherited(path)
		data, err = call(path, pipeTimeout, func() ([]byte, error) { return readAll(path, limit, named) })
	}
	if _, named := errors.AsType[*fs.PathError](err); err != nil && !named {
		err = &fs.PathError{Op: "read", Path: path, Err: err}
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && failed.Op == "stat" {
		failed.Op = "open" // to the reader it is all one step
	}
	return data, err
}

func readAll(path string, limit Limit, namedPipe bool) ([]byte, error) {
	// Without O_NONBLOCK, a named pipe that has no writer would hang the open.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	// Streams and files in /proc report no size, so count what arrives.
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	for deadline := time.Now().Add(writerWait); namedPipe && err == nil && len(data) == 0; {
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("%w, but a pipe that nothing writes to", ErrNotRegular)
		}
		time.Sleep(writerWait / 20)
		data, err = io.ReadAll(io.LimitReader(file, int64(limit)+1))
	}
	if len(data) > int(limit) {
		return nil, tooLarge(limit)
	}
	return data, err
}

func tooLarge(limit Limit) error { return fmt.Errorf("%w of %d MiB", ErrTooLarge, limit>>20) }
