//go:build e2e

package dist_test

import (
	"path/filepath"
	"strings"
	"testing"
)

// sbom is read as CycloneDX's specification has it, not by the library that wrote it.
type sbom struct {
	BOMFormat  string
	Components []struct {
		Ref           string `json:"bom-ref"`
		Name, Version string
		PURL          string
		Hashes        []struct{ Content string }
	}
	Dependencies []struct {
		Ref       string
		DependsOn []string
	}
}

// checkSBOM compares each program's entry with the modules that its source imports.
func checkSBOM(t *testing.T, r release) {
	bom := decode[sbom](t, read(t, r.sbom()))
	if bom.BOMFormat != "CycloneDX" {
		t.Errorf("the format is %q", bom.BOMFormat)
	}
	modules := map[string]string{}
	sums := map[string]string{}
	for _, component := range bom.Components {
		if strings.HasPrefix(component.PURL, "pkg:golang/") {
			modules[component.Ref] = component.Name + "@" + component.Version
		} else {
			sums[component.Ref] = "sha256:" + sole(t, component.Hashes).Content
		}
	}
	listed := map[string][]string{}
	for _, dependency := range bom.Dependencies {
		for _, reference := range dependency.DependsOn {
			listed[dependency.Ref] = append(listed[dependency.Ref], modules[reference])
		}
	}
	root := checkout(t)
	stdlib := "stdlib@" + strings.TrimPrefix(strings.TrimSpace(run(t, root, nil, "go", "env", "GOVERSION")), "go")
	for _, program := range []string{admin, agent, server} {
		name := filepath.Base(r.binary(program))
		if sums[name] != digest(read(t, r.binary(program))) {
			t.Errorf("the SBOM has another build of %s", program)
		}
		const format = "{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}}{{end}}{{end}}"
		imported := run(t, root, nil, "sh", "-ec", `go list -tags grpcnotrace -deps -f "$0" "$1" | sort -u`, format, "./cmd/"+program)
		sameSet(t, "the SBOM of "+program, listed[name], append(strings.Fields(imported), stdlib))
	}
}
