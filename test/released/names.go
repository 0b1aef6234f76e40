package released

import (
	"encoding"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

// JSON lists the fields that T has as JSON, each with its path and its type.
func JSON[T any](name string) []string { return Fields(name+" ", reflect.TypeFor[T](), "json") }

// Fields lists the paths below a type, as a struct tag names them.
func Fields(path string, t reflect.Type, tag string) []string {
	if t.Kind() == reflect.Pointer {
		return Fields(path, t.Elem(), tag)
	}
	switch kind := t.Kind(); {
	case reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()), kind == reflect.String:
		return []string{path + " string"}
	case kind == reflect.Bool:
		return []string{path + " boolean"}
	case kind == reflect.Slice:
		return Fields(path+"[]", t.Elem(), tag)
	case kind == reflect.Map:
		return Fields(path+".*", t.Elem(), tag)
	case kind != reflect.Struct:
		return []string{path + " number"}
	}
	var lines []string
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get(tag), ",")
		switch {
		case name == "" && field.Anonymous:
			lines = append(lines, Fields(path, field.Type, tag)...)
		case name == "" && field.IsExported():
			lines = append(lines, Fields(path+"."+field.Name, field.Type, tag)...)
		case name != "-" && field.IsExported():
			lines = append(lines, Fields(path+"."+name, field.Type, tag)...)
		}
	}
	return lines
}

// Values lists the values of the constants of type T. It reads them from the source, so that none is forgotten.
func Values[T ~string](t testing.TB, name string) []string {
	t.Helper()
	kind := reflect.TypeFor[T]()
	_, dir, _ := strings.Cut(kind.PkgPath(), "/kubelet-ca/")
	files, _ := filepath.Glob(filepath.Join(Checkout(t), dir, "*.go")) // the pattern is well formed
	var lines []string
	for _, path := range files {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			if value, ok := constantOf(node, kind.Name()); ok && value != "" {
				lines = append(lines, name+" = "+value)
			}
		}
	}
	if len(lines) == 0 {
		t.Fatalf("found no constant of the type %s", kind)
	}
	return lines
}

// constantOf matches `Name Type = "value"`.
func constantOf(node ast.Node, typeName string) (value string, ok bool) {
	spec, ok := node.(*ast.ValueSpec)
	if !ok || len(spec.Values) != 1 {
		return "", false
	}
	kind, isNamed := spec.Type.(*ast.Ident)
	literal, isLiteral := spec.Values[0].(*ast.BasicLit)
	if !isNamed || !isLiteral || kind.Name != typeName {
		return "", false
	}
	value, err := strconv.Unquote(literal.Value)
	return value, err == nil
}

// Metrics lists the project's own metrics, each with its type and its labels. A vector shows only once it has a series.
func Metrics(t testing.TB, source prometheus.Gatherer) []string {
	t.Helper()
	families, err := source.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for _, family := range families {
		if name := family.GetName(); strings.HasPrefix(name, "kubelet_ca_") {
			lines = append(lines, name+" "+strings.ToLower(family.GetType().String()))
			for _, label := range family.GetMetric()[0].GetLabel() {
				lines = append(lines, name+"{"+label.GetName()+"}")
			}
		}
	}
	return lines
}
