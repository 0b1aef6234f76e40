package text

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"testing"
)

func TestOnlyJoinedErrorsStartALine(t *testing.T) {
	named := &fs.PathError{Op: "open", Path: "a\nPASS\x1b", Err: fs.ErrNotExist}
	got := ErrorLines(fmt.Errorf("in %s: %w", "b\nc", errors.Join(named, errors.New("second"))))
	if want := []string{`in b\nc: open a\nPASS\x1b: file does not exist`, "second"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
