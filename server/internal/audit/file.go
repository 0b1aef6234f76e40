package audit

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// A file is the log on disk. It is not safe for concurrent use.
type file struct {
	path string
	open *os.File
	// scratch has no name, and is on the log's disk. It is nil where only the log itself may be written.
	scratch *os.File
}

// append returns nil only once lines are on disk.
func (f *file) append(lines []byte) error {
	size, err := f.reopen()
	if err != nil {
		return err
	}
	// A crash may have torn the last line. Never join a record to it.
	if last := []byte{'\n'}; size > 0 {
		if _, err := f.open.ReadAt(last, size-1); err == nil && last[0] != '\n' {
			lines = append([]byte{'\n'}, lines...)
		}
	}
	if _, err = f.open.Write(lines); err == nil {
		err = f.open.Sync()
	}
	if err != nil {
		// These records are refused, so take back any part of them that fitted.
		if info, statErr := f.open.Stat(); statErr == nil && info.Size() > size {
			_ = f.open.Truncate(size)
		}
	}
	return err
}

// try does what append would, and leaves no record. It finds a disk that is full, read-only or silent before a node does.
func (f *file) try() error {
	if _, err := f.reopen(); err != nil {
		return err
	}
	again, err := os.OpenFile(f.path, os.O_RDWR|os.O_APPEND, 0)
	if err == nil {
		_ = again.Close()
	} else if !errors.Is(err, fs.ErrNotExist) { // it has just been rotated
		return err
	}
	if f.scratch == nil {
		scratch, err := os.CreateTemp(filepath.Dir(f.path), ".audit-check")
		if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
			return nil
		} else if err != nil {
			return f.blame(err)
		}
		f.scratch, _ = scratch, os.Remove(scratch.Name())
	}
	if _, err = f.scratch.WriteAt(make([]byte, 4096), 0); err == nil {
		err = f.scratch.Sync()
	}
	return f.blame(cmp.Or(err, f.scratch.Truncate(0)))
}

// blame names the log in place of the scratch file.
func (f *file) blame(err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("the disk of %s: %w", f.path, failed.Err)
	}
	return err
}

// reopen follows a rotation, so none needs a signal. It returns the file's size.
func (f *file) reopen() (int64, error) {
	named, err := os.Stat(f.path)
	if err == nil && !named.Mode().IsRegular() {
		return 0, &fs.PathError{Op: "open", Path: f.path, Err: bounded.ErrNotRegular}
	}
	if err == nil && f.open != nil {
		if open, err := f.open.Stat(); err == nil && os.SameFile(open, named) {
			return open.Size(), nil
		}
	}
	_ = f.close() // all that it holds has been synced
	open, err := os.OpenFile(f.path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	f.open = open
	// A new file survives a power cut only once its directory is synced.
	dir, err := os.Open(filepath.Dir(f.path))
	if err != nil {
		return 0, err
	}
	if err := errors.Join(dir.Sync(), dir.Close()); err != nil {
		return 0, err
	}
	return open.Seek(0, io.SeekEnd)
}

func (f *file) close() (err error) {
	for _, open := range []*os.File{f.open, f.scratch} {
		if open != nil {
			err = errors.Join(err, open.Close())
		}
	}
	f.open, f.scratch = nil, nil
	return err
}
