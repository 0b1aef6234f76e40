package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// build links the test binary of each directory, and returns the top-level tests that match pattern.
func build(ctx context.Context, work, overlay, pattern string, dirs []string) ([]*test, error) {
	var tests []*test
	for i, dir := range dirs {
		binary := filepath.Join(work, fmt.Sprintf("%d.test", i))
		compile := exec.CommandContext(ctx, "go", "test", "-c", "-vet=off", "-ldflags=-s -w", "-overlay", overlay, "-o", binary, "./"+filepath.Clean(dir))
		if out, err := compile.CombinedOutput(); err != nil {
			return nil, fmt.Errorf("building the tests of %s: %w\n%s", dir, err, out)
		}
		if _, err := os.Stat(binary); os.IsNotExist(err) {
			continue // the package has no tests
		}
		names, err := isolated(ctx, dir, binary, "-test.list", pattern).CombinedOutput()
		if err != nil {
			return nil, fmt.Errorf("listing the tests of %s in a network namespace: %w\n%s", dir, err, names)
		}
		for name := range strings.FieldsSeq(string(names)) {
			tests = append(tests, &test{dir: dir, binary: binary, name: name})
		}
	}
	return tests, nil
}
