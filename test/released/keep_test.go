package released_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/released"
)

// A list whose test was deleted along with a package would guard nothing.
func TestEveryListIsChecked(t *testing.T) {
	var tests strings.Builder
	checkout := os.DirFS(released.Checkout(t))
	expect.OK(t, fs.WalkDir(checkout, ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == "released_test.go" {
			tests.Write(testpki.Must(fs.ReadFile(checkout, path)))
		}
		return err
	}))
	for _, r := range released.All(t) {
		for _, entry := range testpki.Must(os.ReadDir(r.Path("names"))) {
			list := strings.TrimSuffix(entry.Name(), filepath.Ext(entry.Name()))
			if !strings.Contains(tests.String(), fmt.Sprintf("released.Keep(t, %q", list)) {
				t.Errorf("no released_test.go checks the list %s of release %s", list, r.Commit)
			}
		}
	}
}

type complaints struct {
	testing.TB
	all []string
}

func (c *complaints) Errorf(format string, args ...any) {
	c.all = append(c.all, fmt.Sprintf(format, args...))
}

func TestARenamedNameFailsAndANewOneDoesNot(t *testing.T) {
	var today []string
	for _, r := range released.All(t) {
		today = append(today, strings.Split(string(testpki.Must(os.ReadFile(r.Path("names/refusals.txt")))), "\n")...)
	}
	heard := &complaints{TB: t}
	released.Keep(heard, "refusals", today, []string{"A_NEW_REASON"})
	expect.Equal(t, heard.all, nil)

	released.Keep(heard, "refusals", strings.Split(strings.ReplaceAll(strings.Join(today, "\n"), "NODE_DENIED", "NODE_BANNED"), "\n"))
	expect.OK(t, expect.Contains(fmt.Sprint(heard.all), "NODE_DENIED", "gone or has changed"))
}

func TestFieldsHaveTheirPathsAndTypes(t *testing.T) {
	type inner struct {
		At *time.Time `json:"at,omitempty"`
	}
	type outer struct {
		inner
		Items    []inner        `json:"items"`
		Counts   map[string]int `json:"counts"`
		Untagged bool
		Hidden   string `json:"-"`
	}
	expect.Equal(t, released.JSON[outer]("x"), []string{"x .at string", "x .items[].at string", "x .counts.* number", "x .Untagged boolean"})
}
