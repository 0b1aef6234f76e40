package yamllimit_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded/yamllimit"
)

func TestLimits(t *testing.T) {
	laughs := "a0: &a0 [x]\n"
	for i := range 60 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	ladder := "a0: &a0 x\n"
	for i := range 150 {
		ladder += fmt.Sprintf("a%d: &a%[1]d [*a%d]\n", i+1, i)
	}
	wide := "a: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", 20_000) + "]\n"
	for what, tc := range map[string]struct{ yaml, want string }{
		"one large anchor":       {wide, "aliases expand"},
		"in a second document":   {"a: b\n---\n" + wide, "aliases expand"},
		"with a flaw at the end": {wide + "]", "cannot be measured"},
		"aliases of aliases":     {laughs, "aliases expand"},
		"merges":                 {"a: &a {k: " + strings.Repeat("x", 100_000) + "}\nb: [" + strings.Repeat("{<<: *a},", 100) + "]", "aliases expand"},
		"a tag's prefix":         {"%TAG !a! x\n---\n[!a!b c]", "%TAG"},
		"many comments":          {strings.Repeat("#\n", 300_000), "more than 200000 values"},
		"a cycle":                {"a: &a [*a]", "contains itself"},
		"deep":                   {strings.Repeat("[", 200) + strings.Repeat("]", 200), "nested"},
		"deeper":                 {strings.Repeat("- ", 50_000), "nested"},
		"deep through aliases":   {ladder, "nested"},
		"many values":            {"[" + strings.Repeat("a,", 300_000) + "]", "more than 200000 values"},
		"a shared CA":            {"a: &a " + strings.Repeat("x", 1500) + "\nb:\n" + strings.Repeat("- {ca: *a}\n", 1000), ""},
		"merely malformed":       {"a: [", ""},
		"empty":                  {"", ""},
	} {
		if err := yamllimit.Check([]byte(tc.yaml)); (err == nil) != (tc.want == "") || !strings.Contains(fmt.Sprint(err), tc.want) {
			t.Errorf("%s: got %v, want %q", what, err, tc.want)
		}
	}
}
