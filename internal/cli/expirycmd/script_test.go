package expirycmd_test

import (
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/expirycmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"kubelet-ca": func() {
		root := &cobra.Command{Use: "kubelet-ca"}
		root.AddCommand(expirycmd.New())
		os.Exit(term.Main(root))
	}})
}

// issued holds a script's certificates by common name.
type issued map[string]testpki.Pair

type issuedKey struct{}

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Values[issuedKey{}] = issued{}
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"ca":     func(ts *testscript.TestScript, _ bool, args []string) { writeCert(ts, args, testpki.AsCA("")) },
			"leaf":   func(ts *testscript.TestScript, _ bool, args []string) { writeCert(ts, args) },
			"expand": expand,
		},
	})
}

// writeCert takes FILE NAME UNTIL [ISSUER], and appends to FILE. NAME may have
// Go's escapes. UNTIL is a date, or a duration from now.
func writeCert(ts *testscript.TestScript, args []string, edits ...testpki.Edit) {
	if len(args) < 3 {
		ts.Fatalf("want FILE NAME UNTIL [ISSUER]")
	}
	name, err := strconv.Unquote(`"` + args[1] + `"`)
	ts.Check(err)
	until, err := time.Parse(time.DateOnly, args[2])
	if err != nil {
		left, err := time.ParseDuration(args[2])
		ts.Check(err)
		until = time.Now().Add(left)
	}
	all, _ := ts.Value(issuedKey{}).(issued)
	var issuer testpki.Pair
	if len(args) > 3 {
		issuer = all[args[3]]
	}
	pair := issuer.Leaf(append(edits, func(c *x509.Certificate) { c.Subject.CommonName, c.NotAfter = name, until })...)
	all[args[1]] = pair

	file := ts.MkAbs(args[0])
	ts.Check(os.MkdirAll(filepath.Dir(file), 0o700))
	before, err := os.ReadFile(file)
	if !os.IsNotExist(err) {
		ts.Check(err)
	}
	ts.Check(os.WriteFile(file, append(before, pair.CertPEM()...), 0o600))
}

// expand takes FILE, and puts in it the base64 of the certificate that each ${NAME} names.
func expand(ts *testscript.TestScript, _ bool, args []string) {
	all, _ := ts.Value(issuedKey{}).(issued)
	content := os.Expand(ts.ReadFile(args[0]), func(name string) string {
		pair, ok := all[name]
		if !ok {
			ts.Check(fmt.Errorf("no certificate %q", name))
		}
		return base64.StdEncoding.EncodeToString(pair.CertPEM())
	})
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), []byte(content), 0o600))
}
