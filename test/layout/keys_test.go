package layout

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	root      = "../.."
	keyHolder = "server/internal/ca/"
)

// waysToAKey maps each import, and each name after a dot, that leads to a private key or a signature, to the
// folders and files outside keyHolder that may use it.
var waysToAKey = map[string][]string{
	"github.com/cloudflare/cfssl":              nil,
	"github.com/aws/aws-sdk-go-v2/service/kms": {"internal/provider/aws/kmskey/"},
	// That command only puts the opener in the server's environment.
	module + "internal/provider/aws/kmskey": {"internal/cli/servercmd/"},
	"OpenKey":                               {"internal/cli/servercmd/"},

	// That package has a new key vouch for itself, and for nothing else.
	"CreateCertificate":    {"internal/rpc/introduce/"},
	"X509KeyPair":          nil,
	"LoadX509KeyPair":      nil,
	"LoadCA":               nil,
	"ReadPrivateKey":       nil,
	"ParsePKCS1PrivateKey": {"pkiutil/"},
	"ParsePKCS8PrivateKey": {"pkiutil/"},
	"ParseECPrivateKey":    {"pkiutil/"},
	// That is an add-on's own key.
	"ParsePrivateKey": {"server/internal/publish/addon.go"},

	// The stored keyset has any generated keys in it. Only an audited backup takes it elsewhere.
	"LoadWithKeys":    {"server/internal/keyset/"},
	"MarshalWithKeys": {"server/internal/keyset/", "server/internal/admin/backup.go"},
	"ForStorage":      {"server/internal/keyset/keyset.go"},
	"Generated":       nil,
}

// sourcesOfTheServer parses all of this module's code that the server links, by path from the root.
func sourcesOfTheServer(t *testing.T) map[string]*ast.File {
	t.Helper()
	sources := map[string]*ast.File{}
	for _, linked := range linkedBy(t, "cmd/kubelet-ca-server") {
		dir, ours := strings.CutPrefix(linked, module)
		if !ours {
			continue
		}
		paths, err := fs.Glob(os.DirFS(root), dir+"/*.go")
		if err != nil {
			t.Fatal(err)
		}
		for _, path := range paths {
			if strings.HasSuffix(path, "_test.go") {
				continue
			}
			sources[path], err = parser.ParseFile(token.NewFileSet(), filepath.Join(root, path), nil, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	return sources
}

// waysIn returns the keys of waysToAKey that a file uses.
func waysIn(file *ast.File) (ways []string) {
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.ImportSpec:
			path, _ := strconv.Unquote(node.Path.Value) // the parser has checked it
			for way := range waysToAKey {
				if strings.HasPrefix(path+"/", way+"/") {
					ways = append(ways, way)
				}
			}
		case *ast.SelectorExpr:
			if _, listed := waysToAKey[node.Sel.Name]; listed {
				ways = append(ways, node.Sel.Name)
			}
		}
		return true
	})
	return ways
}

func TestOnlyOnePackageOfTheServerReachesAKey(t *testing.T) {
	var byTheHolder []string
	for path, file := range sourcesOfTheServer(t) {
		if strings.HasPrefix(path, keyHolder) {
			byTheHolder = append(byTheHolder, waysIn(file)...)
			continue
		}
		for _, way := range waysIn(file) {
			covers := func(allowed string) bool { return strings.HasPrefix(path, allowed) }
			if !slices.ContainsFunc(waysToAKey[way], covers) {
				t.Errorf("%s uses %s, which is for %s", path, way, keyHolder)
			}
		}
	}
	// After a change of name, the table would otherwise guard nothing.
	for _, way := range []string{"github.com/cloudflare/cfssl", "OpenKey", "CreateCertificate", "LoadCA", "ReadPrivateKey", "ParsePrivateKey", "Generated"} {
		if !slices.Contains(byTheHolder, way) {
			t.Errorf("%s does not use %s", keyHolder, way)
		}
	}
}

// The compiler then keeps a signer from every other package.
func TestTheHolderOfKeysOffersNoSigner(t *testing.T) {
	for path, file := range sourcesOfTheServer(t) {
		if !strings.HasPrefix(path, keyHolder) {
			continue
		}
		ast.FileExports(file)
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.BlockStmt:
				return false
			case *ast.FuncDecl:
				return isOffered(node)
			case *ast.InterfaceType:
				t.Errorf("%s offers an interface, which could hold a key", path)
			case *ast.Ident:
				if slices.Contains([]string{"Signer", "MessageSigner", "PrivateKey", "any"}, node.Name) {
					t.Errorf("%s offers the type %s", path, node.Name)
				}
			}
			return true
		})
	}
}

// isOffered leaves out the methods of unexported types.
func isOffered(function *ast.FuncDecl) bool {
	if function.Recv == nil {
		return true
	}
	receiver := types.ExprString(function.Recv.List[0].Type)
	return ast.IsExported(strings.TrimPrefix(receiver, "*"))
}
