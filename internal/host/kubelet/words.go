package kubelet

import (
	"errors"
	"strconv"
	"strings"
)

var errOpenQuote = errors.New("a quote is never closed")

// An unescaper takes text that starts with a backslash and at least one more
// byte. It returns what the escape stands for, and the text after it.
type unescaper func(s string) (value, rest string)

// unescapeC is for unit files.
func unescapeC(s string) (value, rest string) {
	switch s[1] {
	case 's':
		return " ", s[2:]
	case '"', '\'', ' ':
		return s[1:2], s[2:]
	}
	r, _, rest, err := strconv.UnquoteChar(s, 0)
	if err != nil {
		return s[:2], s[2:]
	}
	return string(r), rest
}

// unescapeNext is for the value of a variable.
func unescapeNext(s string) (value, rest string) { return s[1:2], s[2:] }

// splitWords splits at unquoted white space and removes the quotes, as systemd
// does. On errOpenQuote the last word runs to the end of s.
func splitWords(s string, unescape unescaper) ([]string, error) {
	var words []string
	var word strings.Builder
	var quote byte
	inWord := false
	for s != "" {
		c, rest := s[0], s[1:]
		switch {
		case c == '\\' && rest != "":
			var value string
			value, rest = unescape(s)
			word.WriteString(value)
			inWord = true
		case quote != 0 && c == quote:
			quote = 0
		case quote == 0 && (c == '"' || c == '\''):
			quote, inWord = c, true
		case quote == 0 && (isBlank(c) || isLineEnd(c)):
			if inWord {
				words = append(words, word.String())
			}
			word.Reset()
			inWord = false
		default:
			word.WriteByte(c)
			inWord = true
		}
		s = rest
	}
	if inWord {
		words = append(words, word.String())
	}
	if quote != 0 {
		return words, errOpenQuote
	}
	return words, nil
}

func isBlank(c byte) bool   { return c == ' ' || c == '\t' }
func isLineEnd(c byte) bool { return c == '\n' || c == '\r' }
