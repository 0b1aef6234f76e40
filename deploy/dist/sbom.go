package main

import (
	"context"
	"debug/buildinfo"
	"io"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/package-url/packageurl-go"
)

// buildSBOM lists what the linker recorded in each program. Packages and images hold those same programs.
func (r *release) buildSBOM(context.Context) error {
	var programs []cdx.Component
	var dependencies []cdx.Dependency
	libraries := map[string]cdx.Component{}
	for _, target := range r.platforms {
		for _, p := range target.programs() {
			described, linked, err := r.describeBinary(r.binary(p, target))
			if err != nil {
				return err
			}
			var references []string
			for _, library := range linked {
				libraries[library.BOMRef] = library
				references = append(references, library.BOMRef)
			}
			programs = append(programs, described)
			dependencies = append(dependencies, cdx.Dependency{Ref: described.BOMRef, Dependencies: &references})
		}
	}
	components := programs
	for _, reference := range slices.Sorted(maps.Keys(libraries)) {
		components = append(components, libraries[reference])
	}

	// It has no serial number, since that would be random.
	bom := cdx.NewBOM()
	bom.Metadata = &cdx.Metadata{
		Timestamp: r.date.Format(time.RFC3339),
		Component: &cdx.Component{
			Type: cdx.ComponentTypeApplication, Name: "kubelet-ca", Version: r.version.stamp,
			Licenses: &cdx.Licenses{{License: &cdx.License{ID: license}}},
		},
	}
	bom.Components = &components
	bom.Dependencies = &dependencies
	return create(r.artifact("kubelet-ca-sbom", ".cdx.json"), func(w io.Writer) error {
		return cdx.NewBOMEncoder(w, cdx.BOMFileFormatJSON).SetPretty(true).EncodeVersion(bom, cdx.SpecVersion1_6)
	})
}

func (r *release) describeBinary(file string) (binary cdx.Component, linked []cdx.Component, _ error) {
	info, err := buildinfo.ReadFile(file)
	if err != nil {
		return binary, nil, err
	}
	// Go's vulnerability database has the standard library under this name.
	linked = append(linked, describeModule("stdlib", strings.TrimPrefix(info.GoVersion, "go")))
	for _, dependency := range info.Deps {
		if dependency.Replace != nil {
			dependency = dependency.Replace
		}
		linked = append(linked, describeModule(dependency.Path, dependency.Version))
	}
	sum, err := checksum(file)
	name := filepath.Base(file)
	binary = cdx.Component{
		BOMRef: name, Type: cdx.ComponentTypeApplication, Name: name, Version: r.version.stamp,
		Hashes: &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: sum}},
	}
	return binary, linked, err
}

func describeModule(modulePath, version string) cdx.Component {
	namespace, name := path.Split(modulePath)
	url := packageurl.NewPackageURL(packageurl.TypeGolang, strings.TrimSuffix(namespace, "/"), name, version, nil, "").ToString()
	return cdx.Component{BOMRef: url, Type: cdx.ComponentTypeLibrary, Name: modulePath, Version: version, PackageURL: url}
}
