package machine_test

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/machine"
)

func TestValidName(t *testing.T) {
	longest := strings.Repeat("a.", 126) + "a"
	for text, want := range map[string]bool{
		"a": true, "1.a-b": true, longest: true,
		longest + "a": false, strings.Repeat("a", 64): false, "": false, "a.": false, "a..b": false, "-a": false, "a-": false,
		"A": false, "*.a": false, "a b": false, "a\n": false, "10.0.0.1": false,
	} {
		if got := machine.ValidName(text); got != want {
			t.Errorf("ValidName(%q) = %t, want %t", text, got, want)
		}
	}
}
