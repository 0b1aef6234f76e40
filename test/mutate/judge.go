package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

type verdict string

const (
	killed verdict = "killed"
	// hung is as good as killed, unless the machine was too busy. Give the output to -only to find out.
	hung     verdict = "timed out"
	survived verdict = "survived"
	// unreached survives too: in no test does the condition have the other value.
	unreached verdict = "not reached"
)

// A test is a top-level test, and what it did with no mutant.
type test struct {
	dir, binary, name string
	took              time.Duration
	// reaches has the ID of each mutant that would have changed a value in it.
	reaches map[string]bool
}

func (t *test) run(ctx context.Context, timeout time.Duration, env string) ([]byte, error) {
	// A test that is killed cannot clean up.
	temp, err := os.MkdirTemp(filepath.Dir(t.binary), "")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(temp) }()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cmd := isolated(ctx, t.dir, t.binary, "-test.failfast", "-test.run", "^"+t.name+"$")
	cmd.Env = append(cmd.Environ(), "TMPDIR="+temp, env)
	out, err := cmd.CombinedOutput()
	return out, cmp.Or(ctx.Err(), err)
}

func (t *test) measure(ctx context.Context) error {
	log := t.binary + "." + t.name
	if err := os.WriteFile(log, nil, 0o600); err != nil {
		return err
	}
	started := time.Now()
	if out, err := t.run(ctx, 10*time.Minute, "MUTATE_LOG="+log); err != nil {
		return fmt.Errorf("%s in %s fails with no mutant: %w\n%s", t.name, t.dir, err, out)
	}
	t.took, t.reaches = time.Since(started), map[string]bool{}
	ids, err := os.ReadFile(log)
	for id := range strings.FieldsSeq(string(ids)) {
		t.reaches[id] = true
	}
	return err
}

// judge runs the tests that reach a mutant, cheapest first, until one fails.
func judge(ctx context.Context, m mutant, tests []*test) (verdict, error) {
	tests = slices.DeleteFunc(slices.Clone(tests), func(t *test) bool { return !t.reaches[m.id()] })
	if len(tests) == 0 {
		return unreached, nil
	}
	slices.SortFunc(tests, func(a, b *test) int { return cmp.Compare(a.took, b.took) })
	for _, t := range tests {
		_, err := t.run(ctx, 3*t.took+10*time.Second, "MUTATE_ID="+m.id())
		_, failed := errors.AsType[*exec.ExitError](err)
		switch {
		case failed:
			return killed, nil
		case errors.Is(err, context.DeadlineExceeded):
			return hung, nil
		case err != nil:
			return "", err
		}
	}
	return survived, nil
}
