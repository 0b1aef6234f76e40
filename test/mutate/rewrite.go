package main

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
	gobuild "go/build"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// hook is the source of the function that every condition is passed through, without its package clause.
//
//go:embed hook.go.txt
var hook string

// A mutant is one condition, forced to one value.
type mutant struct {
	// condition numbers the conditions of all files.
	condition int
	forced    bool
	position  token.Position
	source    string
}

// id is what the hook calls the mutant.
func (m mutant) id() string { return fmt.Sprintf("%d=%t", m.condition, m.forced) }

func (m mutant) String() string { return fmt.Sprintf("%s: %s => %t", m.position, m.source, m.forced) }

// A rewriter holds every mutant in one version of the source, so that each test binary is linked once.
type rewriter struct {
	conditions int
	mutants    []mutant
	sources    map[string][]byte // by the path that each stands in for
}

// rewrite returns the mutants of the packages in dirs, and the file for go's -overlay flag. It writes only to work.
func rewrite(work string, dirs []string) (mutants []mutant, overlay string, err error) {
	r := rewriter{sources: map[string][]byte{}}
	for _, dir := range dirs {
		pkg, err := gobuild.ImportDir(dir, 0)
		if err != nil {
			return nil, "", err
		}
		r.sources[filepath.Join(dir, "mutate_hook.go")] = []byte("package " + pkg.Name + "\n" + hook)
		for _, name := range pkg.GoFiles {
			if err := r.file(filepath.Join(dir, name)); err != nil {
				return nil, "", err
			}
		}
	}
	overlay = filepath.Join(work, "overlay.json")
	return r.mutants, overlay, r.writeOverlay(overlay)
}

func (r *rewriter) file(path string) error {
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, path, source, parser.SkipObjectResolution)
	if err != nil {
		return err
	}
	inserts := map[int]string{}
	for _, c := range conditionsIn(file) {
		r.conditions++
		from, to := files.Position(c.expr.Pos()), files.Position(c.expr.End())
		inserts[from.Offset] += fmt.Sprintf("mutateHook(%d, ", r.conditions)
		inserts[to.Offset] += ")"
		oneLine := strings.Join(strings.Fields(string(source[from.Offset:to.Offset])), " ")
		for _, forced := range c.forced {
			r.mutants = append(r.mutants, mutant{condition: r.conditions, forced: forced, position: from, source: oneLine})
		}
	}
	var out bytes.Buffer
	for offset, b := range source {
		out.WriteString(inserts[offset])
		out.WriteByte(b)
	}
	r.sources[path] = out.Bytes()
	return nil
}

func (r *rewriter) writeOverlay(overlay string) error {
	replace := map[string]string{}
	for path, source := range r.sources {
		replace[path] = overlay + "." + strconv.Itoa(len(replace))
		if err := os.WriteFile(replace[path], source, 0o600); err != nil {
			return err
		}
	}
	data, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		return err
	}
	return os.WriteFile(overlay, data, 0o600)
}
