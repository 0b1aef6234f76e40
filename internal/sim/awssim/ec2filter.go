package awssim

import (
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	maxFilterValues = 200 // across all of a call's filters
	maxFilterLength = 255
)

// filter passes instances whose field has any one of its values.
type filter struct {
	name     string
	field    func(*record) (value string, present bool)
	literals []string // sorted
	patterns []*regexp.Regexp
}

func parseFilters(params url.Values) ([]filter, *apiError) {
	var filters []filter
	for total := 0; ; {
		prefix := "Filter." + strconv.Itoa(len(filters)+1)
		if !params.Has(prefix + ".Name") {
			return filters, nil
		}
		f := filter{name: params.Get(prefix + ".Name")}
		if f.field = filterField(f.name); f.field == nil {
			return nil, badRequest("InvalidParameterValue", "The filter '%s' is invalid", f.name)
		}
		values := listParam(params, prefix+".Value")
		if total += len(values); total > maxFilterValues {
			return nil, badRequest("FilterLimitExceeded", "The maximum number of filter values specified on a single call is %d", maxFilterValues)
		}
		for _, value := range values {
			switch {
			case len(value) > maxFilterLength:
				return nil, badRequest("FilterLimitExceeded", "The maximum length for a filter value is %d characters", maxFilterLength)
			case strings.ContainsAny(value, `*?\`):
				f.patterns = append(f.patterns, wildcard(value))
			default:
				f.literals = append(f.literals, value)
			}
		}
		slices.Sort(f.literals)
		filters = append(filters, f)
	}
}

func filterField(name string) func(*record) (string, bool) {
	switch name {
	case "instance-id":
		return func(r *record) (string, bool) { return r.ID, true }
	case "private-dns-name":
		return func(r *record) (string, bool) { return r.PrivateDNSName, true }
	case "instance-state-name":
		return func(r *record) (string, bool) { return r.State, true }
	case "vpc-id":
		return func(r *record) (string, bool) { return r.VPC, true }
	}
	if key, ok := strings.CutPrefix(name, "tag:"); ok {
		return func(r *record) (string, bool) {
			value, present := r.Tags[key]
			return value, present
		}
	}
	return nil
}

// wildcard compiles EC2's patterns: * is any run of characters, ? is at most
// one, and a backslash escapes. A caller that passes on an unchecked name
// meets them on AWS, so it must here too.
func wildcard(value string) *regexp.Regexp {
	var expr strings.Builder
	escaped := false
	for _, r := range value {
		switch {
		case !escaped && r == '\\':
			escaped = true
		case !escaped && (r == '*' || r == '?'):
			expr.WriteString("." + string(r))
		default:
			expr.WriteString(regexp.QuoteMeta(string(r)))
			escaped = false
		}
	}
	return regexp.MustCompile("(?s)^" + expr.String() + "$")
}

func (f filter) matches(r *record) bool {
	value, present := f.field(r)
	if !present {
		return false
	}
	_, found := slices.BinarySearch(f.literals, value)
	return found || slices.ContainsFunc(f.patterns, func(p *regexp.Regexp) bool { return p.MatchString(value) })
}

func matchesAll(filters []filter, r *record) bool {
	return !slices.ContainsFunc(filters, func(f filter) bool { return !f.matches(r) })
}
