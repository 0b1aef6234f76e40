// Package yamllimit refuses YAML that would take far more memory to decode than any real file does.
// Call Check before any parser sees the text.
package yamllimit

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	// A parser takes about 200 bytes for each value, however short.
	maxValues = 200_000
	maxDepth  = 100
	// maxExpansion is the most that aliases may add. Each value counts as its text and valueCost.
	maxExpansion, valueCost = 4 << 20, 16
)

// ErrOverLimit is in each of Check's errors. They read on from the file's name, and quote nothing of it.
var ErrOverLimit = errors.New("is over a limit on YAML")

// Check returns nil if data, which has been through textfile.Normalize, is safe to decode. It may still be malformed.
func Check(data []byte) error {
	// Counted before parsing, since parsing is the cost. Every value or comment comes with one of these marks.
	marks := 0
	for _, mark := range []string{",", ":", "[", "{", "?", "- ", "-\t", "-\n", "-\u0085", "-\u2028", "-\u2029", "#"} {
		marks += bytes.Count(data, []byte(mark))
	}
	if marks > maxValues {
		return fmt.Errorf("%w: it has more than %d values", ErrOverLimit, maxValues)
	}
	// The parser copies a directive's prefix into each value that uses it. No file of Kubernetes has one.
	for _, lineEnd := range []string{"\n", "\r", "\u0085", "\u2028", "\u2029"} {
		if bytes.HasPrefix(data, []byte("%TAG")) || bytes.Contains(data, []byte(lineEnd+"%TAG")) {
			return fmt.Errorf("%w: it has a %%TAG directive", ErrOverLimit)
		}
	}
	m := meter{anchors: map[*yaml.Node]extent{}}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); err != nil {
			if strings.Contains(err.Error(), "exceeded max depth") {
				return errTooDeep
			}
			// The caller's parser says what is malformed. In case it forgives more than this one, it gets few aliases to expand.
			if aliases := bytes.Count(data, []byte("*")); !errors.Is(err, io.EOF) && bytes.Contains(data, []byte("&")) && (aliases > 8 || aliases*len(data) > maxExpansion) {
				return fmt.Errorf("%w: it is malformed, so its aliases cannot be measured", ErrOverLimit)
			}
			return nil
		}
		if _, err := m.measure(&document, 0); err != nil {
			return err
		}
	}
}

var errTooDeep = fmt.Errorf("%w: it is nested more than %d deep", ErrOverLimit, maxDepth)

// An extent is how large and how deep a value is, with its aliases expanded.
type extent struct{ size, height int }

type meter struct {
	anchors  map[*yaml.Node]extent
	expanded int
}

func (m *meter) measure(node *yaml.Node, depth int) (extent, error) {
	whole := extent{size: valueCost + len(node.Value)}
	if node.Kind == yaml.AliasNode {
		var finished bool
		if whole, finished = m.anchors[node.Alias]; !finished {
			return whole, fmt.Errorf("%w: the alias on line %d contains itself", ErrOverLimit, node.Line)
		}
		if m.expanded += whole.size; m.expanded > maxExpansion {
			return whole, fmt.Errorf("%w: its aliases expand to more than %d MiB", ErrOverLimit, maxExpansion>>20)
		}
	}
	if depth+whole.height > maxDepth {
		return whole, errTooDeep
	}
	for _, child := range node.Content {
		part, err := m.measure(child, depth+1)
		if err != nil {
			return whole, err
		}
		whole = extent{size: whole.size + part.size, height: max(whole.height, part.height+1)}
	}
	if node.Anchor != "" {
		m.anchors[node] = whole
	}
	return whole, nil
}
