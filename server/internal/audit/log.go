// Package audit is the JSON-lines record of what the server issued, refused and changed.
package audit

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// A Log is safe for concurrent use. Records that arrive during one fsync share the next.
type Log struct {
	replica string
	copyTo  io.Writer
	now     func() time.Time
	failure atomic.Pointer[error]

	mu   sync.Mutex
	next *batch

	// flushing guards each batch's outcome, and is held for no longer than bounded.Timeout.
	flushing sync.Mutex
	// file is used only through bounded.Do, which lets nobody near it while a call is stuck.
	file *file
}

type batch struct {
	lines   []byte
	flushed bool
	err     error
}

// Open opens or creates the log. Each record also goes to copyTo, which must not block, and may be io.Discard.
func Open(path, replica string, copyTo io.Writer, now func() time.Time) (*Log, error) {
	l := &Log{file: &file{path: path}, replica: replica, copyTo: copyTo, now: now}
	if err := bounded.Do(path, func() error {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		_, err := l.file.reopen()
		return err
	}); err != nil {
		return nil, fmt.Errorf("the audit log: %w", err)
	}
	return l, nil
}

// Write returns nil only once the record is on disk. If it gives up on a silent disk, the record may still land.
func (l *Log) Write(r Record) error {
	r.FormatVersion, r.Time, r.Replica = formatVersion, l.now().UTC(), l.replica
	line, err := json.Marshal(r)
	if err != nil {
		return err
	}
	l.mu.Lock()
	if l.next == nil {
		l.next = &batch{}
	}
	b := l.next
	b.lines = append(append(b.lines, line...), '\n')
	l.mu.Unlock()

	l.flushing.Lock()
	defer l.flushing.Unlock()
	if !b.flushed {
		l.mu.Lock()
		l.next = nil
		l.mu.Unlock()
		b.err, b.flushed = bounded.Do(l.file.path, func() error { return l.file.append(b.lines) }), true
		if l.failure.Store(&b.err); b.err == nil {
			_, _ = l.copyTo.Write(b.lines) // the file is the record, and a copy that is lost stops nothing
		}
	}
	return b.err
}

// Failure returns why the last write or Check failed, if it did.
func (l *Log) Failure() error {
	if err := l.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Check tries the disk, since a replica may get no request to try it with. After a failure it also writes a record.
func (l *Log) Check() error {
	l.flushing.Lock()
	err := bounded.Do(l.file.path, l.file.try)
	if err != nil {
		l.failure.Store(&err)
	}
	l.flushing.Unlock()
	if err == nil && l.Failure() != nil {
		return l.Write(Record{Event: Resumed})
	}
	return err
}

// Close closes the file.
func (l *Log) Close() error {
	l.flushing.Lock()
	defer l.flushing.Unlock()
	return bounded.Do(l.file.path, l.file.close)
}
