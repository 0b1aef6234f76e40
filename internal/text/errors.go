package text

import "strings"

// ErrorLines returns an error as printable lines, one for each of the errors that were joined into it.
// Any other line break came from someone's text, such as a file's name, and is escaped.
func ErrorLines(err error) []string { return strings.Split(escape(err), "\n") }

// escape returns the error's message, with no line breaks but those of errors.Join.
func escape(err error) string {
	var causes []error
	separator := ""
	switch wrapper := err.(type) { //nolint:errorlint // This walks the tree, one level at a time.
	case interface{ Unwrap() error }:
		causes = []error{wrapper.Unwrap()}
	case interface{ Unwrap() []error }:
		causes, separator = wrapper.Unwrap(), "\n"
	}
	var out strings.Builder
	rest := err.Error()
	for i, cause := range causes {
		if cause == nil {
			continue
		}
		before, after, found := strings.Cut(rest, cause.Error())
		if !found {
			continue
		}
		if i == 0 || before != separator {
			before = Printable(before)
		}
		out.WriteString(before + escape(cause))
		rest = after
	}
	return out.String() + Printable(rest)
}
