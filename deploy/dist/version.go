package main

import (
	"fmt"
	"regexp"
	"strings"
)

// A version is one version, in the spelling that each format allows.
type version struct {
	// stamp is what --version prints.
	stamp string
	// tag names images and files. Like the chart's appVersion, it has no leading v.
	tag string
	// pkg is valid for both deb and rpm, and sorts alike in both.
	pkg string
	// chart is a semantic version, as Helm requires.
	chart string
}

var (
	// An image tag has at most 128 characters. A space or a quote would split the linker's flags.
	usable = regexp.MustCompile(`^[0-9A-Za-z][0-9A-Za-z._+/-]{0,127}$`)
	// The groups are the release, its pre-release, its build metadata, and what git describe adds.
	described    = regexp.MustCompile(`^v?(\d+(?:\.\d+)+)(-[^+]+?)??(\+.+?)?((?:-\d+-g[0-9a-f]+)?(?:-dirty)?)$`)
	leadingZeros = regexp.MustCompile(`\b0+(\d+)\b`)
	separators   = regexp.MustCompile(`[^0-9A-Za-z]+`)
)

// parseVersion takes whatever git describe prints. A pre-release's package
// sorts before the release's, a later commit's after it, and an untagged one before all.
func parseVersion(stamp string) (version, error) {
	if !usable.MatchString(stamp) {
		return version{}, fmt.Errorf("version %q must start with a letter or digit, and have at most 128 of those and . _ + / -", stamp)
	}
	v := version{stamp: stamp, tag: strings.NewReplacer("+", "-", "/", "-").Replace(stamp)}
	if parts := described.FindStringSubmatch(stamp); parts != nil {
		v.tag = strings.TrimPrefix(v.tag, "v")
		v.pkg = parts[1] + dotted("~", parts[2]) + dotted("+", parts[3]+parts[4])
		v.chart = semantic(parts[1], parts[2], parts[3]+parts[4])
	} else {
		v.pkg = "0.0.0" + dotted("+", stamp)
		v.chart = v.pkg
	}
	return v, nil
}

// semantic makes a version of exactly three numbers. Any further ones join the build metadata.
func semantic(release, preRelease, build string) string {
	numbers := strings.Split(release, ".")
	extra := strings.Join(numbers[min(3, len(numbers)):], ".")
	ordered := strings.Join(append(numbers, "0")[:3], ".") + dotted("-", preRelease)
	return leadingZeros.ReplaceAllString(ordered, "$1") + dotted("+", extra+"."+build)
}

// dotted joins the words of s with dots, after mark. Both formats give a hyphen a meaning of their own.
func dotted(mark, s string) string {
	if s = strings.Trim(separators.ReplaceAllString(s, "."), "."); s == "" {
		return ""
	}
	return mark + s
}
