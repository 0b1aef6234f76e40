// Package manual checks that whatever points into the manual finds its target: links, messages, and the suites that run its commands.
package manual

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

var repo = os.DirFS("../..")

// read returns the files under roots that have one of the extensions, by their paths.
func read(t *testing.T, roots []string, extensions ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, root := range roots {
		expect.OK(t, fs.WalkDir(repo, root, func(name string, entry fs.DirEntry, err error) error {
			if err != nil {
				return err
			}
			// A release's recorded files speak of the manual that it had.
			if name == "test/released/testdata" {
				return fs.SkipDir
			}
			if entry.IsDir() || !slices.Contains(extensions, path.Ext(name)) {
				return nil
			}
			content, err := fs.ReadFile(repo, name)
			files[name] = string(content)
			return err
		}))
	}
	return files
}

func readPages(t *testing.T) map[string]string {
	t.Helper()
	return read(t, []string{"README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs"}, ".md")
}

var (
	heading     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	punctuation = regexp.MustCompile(`[^a-z0-9 -]`)
)

// anchorOf follows GitHub's rule.
func anchorOf(title string) string {
	words := punctuation.ReplaceAllString(strings.ToLower(title), "")
	return strings.ReplaceAll(words, " ", "-")
}

func hasAnchor(page, anchor string) bool {
	return slices.ContainsFunc(heading.FindAllStringSubmatch(page, -1), func(match []string) bool {
		return anchorOf(match[1]) == anchor
	})
}

func TestLinksLeadSomewhere(t *testing.T) {
	link := regexp.MustCompile(`\]\(([^):#]*)#?([^):]*)\)`)
	pages := readPages(t)
	for name, page := range pages {
		for _, match := range link.FindAllStringSubmatch(page, -1) {
			target := name
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			if _, err := fs.Stat(repo, target); err != nil {
				t.Errorf("%s: %v", name, err)
			}
			if anchor := match[2]; anchor != "" && !hasAnchor(pages[target], anchor) {
				t.Errorf("%s: %s has no heading for #%s", name, target, anchor)
			}
		}
	}
}

func TestMessagesNamePagesAndHeadingsThatExist(t *testing.T) {
	mention := regexp.MustCompile(`(?:"([^"\\\n]+)\\?" in )?(docs/[a-z-]+\.md)`)
	pages := readPages(t)
	for name, source := range read(t, []string{"client", "cmd", "deploy", "internal", "server", "test"}, ".go", ".yaml", ".sh", ".txt") {
		for _, match := range mention.FindAllStringSubmatch(source, -1) {
			page, found := pages[match[2]]
			if !found {
				t.Errorf("%s: there is no %s", name, match[2])
			}
			if title := match[1]; title != "" && !hasAnchor(page, anchorOf(title)) {
				t.Errorf("%s: %s has no heading %q", name, match[2], title)
			}
		}
	}
}

// The suites that run these blocks are slow, so a block that has moved should show here first.
func TestTheSuitesFindTheirBlocks(t *testing.T) {
	// A page is a literal or a constant. A name that a + follows is only the start of the block's.
	request := regexp.MustCompile(`(?:"([a-z-]+\.md|\.\./README\.md)"|(\w+)), "([a-z0-9-]+)"(\+?)`)
	constant := regexp.MustCompile(`(\w+) += "([a-z-]+\.md)"`)
	pages := readPages(t)
	sources := read(t, []string{"test"}, ".go")
	constants := map[string]string{}
	for _, source := range sources {
		for _, match := range constant.FindAllStringSubmatch(source, -1) {
			constants[match[1]] = match[2]
		}
	}
	checked := 0
	for name, source := range sources {
		for _, match := range request.FindAllStringSubmatch(source, -1) {
			page := match[1] + constants[match[2]]
			if page == "" {
				continue
			}
			mark := "<!-- tested: " + match[3]
			if match[4] == "" {
				mark += " -->"
			}
			if !strings.Contains(pages[path.Join("docs", page)], mark) {
				t.Errorf("%s: %s has no block marked %q", name, page, match[3])
			}
			checked++
		}
	}
	if checked == 0 {
		t.Error("found no suite that asks for a block")
	}
}
