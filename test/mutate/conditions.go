package main

import (
	"go/ast"
	"go/token"
)

// A condition is a boolean expression, and the values that it is worth forcing to.
type condition struct {
	expr   ast.Expr
	forced []bool
}

// conditionsIn returns a file's conditions. One that contains another comes before it.
func conditionsIn(file *ast.File) []condition {
	var found []condition
	whole := func(expr ast.Expr) {
		if name, ok := expr.(*ast.Ident); !ok || (name.Name != "true" && name.Name != "false") {
			found = append(found, condition{expr, []bool{false, true}})
		}
	}
	ast.PreorderStack(file, nil, func(node ast.Node, stack []ast.Node) bool {
		switch node := node.(type) {
		case *ast.IfStmt:
			whole(node.Cond)
		case *ast.CaseClause:
			if parent, ok := stack[len(stack)-2].(*ast.SwitchStmt); ok && parent.Tag == nil {
				for _, expr := range node.List {
					whole(expr)
				}
			}
		case *ast.ReturnStmt:
			if isBool := boolResults(stack); len(isBool) == len(node.Results) {
				for i, expr := range node.Results {
					if isBool[i] {
						whole(expr)
					}
				}
			}
		case *ast.BinaryExpr:
			// An operand is forced only to the value that removes it. The other value would force the whole.
			for _, operand := range []ast.Expr{node.X, node.Y} {
				inner, ok := operand.(*ast.BinaryExpr)
				if chained := ok && inner.Op == node.Op; !chained && (node.Op == token.LAND || node.Op == token.LOR) {
					found = append(found, condition{operand, []bool{node.Op == token.LAND}})
				}
			}
		}
		return true
	})
	return found
}

// boolResults says which results of the innermost function on the stack are booleans.
func boolResults(stack []ast.Node) []bool {
	var results *ast.FieldList
	for _, node := range stack {
		switch function := node.(type) {
		case *ast.FuncDecl:
			results = function.Type.Results
		case *ast.FuncLit:
			results = function.Type.Results
		}
	}
	if results == nil {
		return nil
	}
	var isBool []bool
	for _, field := range results.List {
		name, ok := field.Type.(*ast.Ident)
		for range max(1, len(field.Names)) {
			isBool = append(isBool, ok && name.Name == "bool")
		}
	}
	return isBool
}
