package main

import (
	"fmt"
	"slices"
	"strings"
)

// A platform is a GOOS and a GOARCH.
type platform struct{ os, arch string }

func (p platform) String() string { return p.os + "/" + p.arch }

// suffix ends the name of an artifact for p.
func (p platform) suffix() string { return "_" + p.os + "_" + p.arch }

func (p platform) programs() []program {
	if p.os == "linux" {
		return []program{agent, admin, server}
	}
	return []program{admin}
}

// parsePlatforms returns a fixed order, since the order shows in an image's digest.
func parsePlatforms(list string) ([]platform, error) {
	supported := []platform{{"linux", "amd64"}, {"linux", "arm64"}, {"darwin", "amd64"}, {"darwin", "arm64"}}
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.ContainsFunc(supported, func(p platform) bool { return p.String() == name }) {
			return nil, fmt.Errorf("platform %q is not one of %v", name, supported)
		}
	}
	return slices.DeleteFunc(supported, func(p platform) bool { return !slices.Contains(names, p.String()) }), nil
}

// linux returns the platforms that get packages and images.
func (r *release) linux() []platform {
	return slices.DeleteFunc(slices.Clone(r.platforms), func(p platform) bool { return p.os != "linux" })
}
