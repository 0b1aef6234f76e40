// Package textfile reads files as editors save them, and as people paste them.
package textfile

import (
	"bytes"
	"fmt"
	"strings"

	xunicode "golang.org/x/text/encoding/unicode"
)

// Normalize returns a text file as UTF-8 with LF line ends and no byte order mark.
func Normalize(data []byte) []byte {
	if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
		if decoded, err := xunicode.UTF16(xunicode.BigEndian, xunicode.ExpectBOM).NewDecoder().Bytes(data); err == nil {
			data = decoded
		}
	}
	// Files joined with cat carry their marks into the middle.
	data = bytes.ReplaceAll(data, []byte("\ufeff"), nil)
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
}

// PasteMistake looks for what pasting leaves in YAML, which the parser reports obscurely or on another line.
func PasteMistake(content string) string {
	for i, line := range strings.Split(content, "\n") {
		switch line = strings.TrimLeft(line, " "); {
		case strings.HasPrefix(line, "#"):
		case strings.HasPrefix(line, "```"):
			return fmt.Sprintf("line %d is a Markdown code fence", i+1)
		case strings.HasPrefix(line, "\t"):
			return fmt.Sprintf("line %d is indented with a tab", i+1)
		case strings.Contains(line, "\u00a0"):
			return fmt.Sprintf("line %d has a no-break space", i+1)
		}
	}
	return ""
}

// Explain adds to a YAML parser's error the paste mistake in content, if there is one.
func Explain(err error, content []byte) error {
	if mistake := PasteMistake(string(content)); mistake != "" {
		return fmt.Errorf("%w (%s)", err, mistake)
	}
	return err
}
