package kubelet

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/text/textfile"
)

func FuzzFlags(f *testing.F) {
	f.Add("--port 1 --rotate_server_certificates --feature-gates=AllBeta=true --address=:: --node-ip=::,x --")
	f.Fuzz(func(t *testing.T, line string) {
		var args []sourced[string]
		for word := range strings.SplitSeq(line, " ") {
			args = append(args, sourced[string]{word, "fuzz"})
		}
		var s settings
		var setup Setup
		given, err := parseFlags(args)
		if err != nil || s.applyFlags(given, "/") != nil || s.fill(&setup) != nil {
			return
		}
		if setup.Port < 1 || setup.Port > 65535 || (setup.Mode == File) != strings.HasPrefix(setup.CertFile, "/") {
			t.Errorf("setup = %+v", setup)
		}
	})
}

func FuzzUnit(f *testing.F) {
	f.Add(kubeadmImage()[libDropIn])
	f.Add("[Service]\nEnvironment='A=\\x41 \"b'\nExecStart=@k \\\n $A ${A} $$")
	f.Fuzz(func(_ *testing.T, content string) {
		var s service
		if s.apply(content, "fuzz") == nil {
			_, _ = s.expand(s.env)
		}
	})
}

// FuzzEnvFile checks that an edit extends one variable and leaves the rest.
func FuzzEnvFile(f *testing.F) {
	f.Add("# c\r\nA=\"a \\\n b\" 'c'\nB=d \\\n e\n")
	f.Fuzz(func(t *testing.T, content string) {
		values := func(content string) (map[string]string, error) {
			assignments, err := parseEnvFile(content)
			found := map[string]string{}
			for _, a := range assignments {
				found[a.name] = a.value
			}
			return found, err
		}
		want, err := values(content)
		if err != nil {
			return
		}
		edited, err := appendToVariable(content, "A", "x")
		check(t, err)
		got, err := values(edited)
		check(t, err)
		if want["A"] != "" {
			want["A"] += " "
		}
		want["A"] += "x"
		for name, value := range want {
			if got[name] != value {
				t.Errorf("in %q, %s = %q, want %q", edited, name, got[name], value)
			}
		}
	})
}

// FuzzConfig checks that a config that can be read can still be read once edited.
func FuzzConfig(f *testing.F) {
	f.Add(nodeadmNode()[nodeadmConfig])
	for content := range configEditCases() {
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, content string) {
		var s settings
		if s.applyConfig(textfile.Normalize([]byte(content)), "fuzz", "/") != nil {
			return
		}
		if edited, err := enableInConfig([]byte(content)); err == nil {
			check(t, s.applyConfig(textfile.Normalize(edited), "fuzz", "/"))
			if !s.bootstrap.value {
				t.Errorf("%q is still off", edited)
			}
		}
	})
}
