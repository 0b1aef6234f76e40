package expiry

import (
	"bytes"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestNamesCannotBreakTheOutput(t *testing.T) {
	const odd = "a\"} 1\nb\\\x1b[2J\t\u009b\u202e"
	cert := pemOf(testpki.CA(odd).Leaf(named(odd), testpki.Valid(-day, year)))
	// The last two names look alike once they are escaped.
	r := tree{pki + odd + ".crt": cert, pki + "\x01.crt": cert, pki + `\x01.crt`: cert, etc + "x.conf": strings.ReplaceAll(
		kubeconfigOf("server-name: a", `client-certificate: "/\e[2J"`), "name: me", `name: "\e[2J"`),
	}.check(t, "/\xff")

	outputs := map[term.Format]*bytes.Buffer{"prometheus": {}}
	must(t, r.WritePrometheus(outputs["prometheus"]))
	for _, format := range []term.Format{term.Table, term.JSON, term.YAML} {
		outputs[format] = &bytes.Buffer{}
		must(t, (&term.Output{Format: format}).Write(outputs[format], r))
	}
	for format, out := range outputs {
		unsafe := func(r rune) bool { return r != '\n' && unicode.IsControl(r) || r == '\u202e' }
		if !utf8.Valid(out.Bytes()) || strings.ContainsFunc(out.String(), unsafe) {
			t.Errorf("%s lets a control character through: %q", format, out)
		}
	}

	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(outputs["prometheus"])
	must(t, err)
	if got := len(families["kubelet_ca_host_certificate_ok"].GetMetric()); got != 6 || len(r.rows()) != 6 {
		t.Errorf("%d series for the rows %q", got, names(r.rows()))
	}
}
