package term

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	xterm "golang.org/x/term"

	"github.com/kubeletca/kubelet-ca/internal/text"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && xterm.IsTerminal(int(file.Fd()))
}

// Progress writes notes and, on a terminal only, a bar that redraws itself. It is safe for concurrent use.
type Progress struct {
	mu    sync.Mutex
	w     io.Writer
	width int // 0 if w is no terminal
	bar   string
	note  string
}

// NewProgress returns progress that writes to w, which should be stderr.
func NewProgress(w io.Writer) *Progress {
	p := &Progress{w: w}
	if file, ok := w.(*os.File); ok && isTerminal(w) {
		p.width = 80
		if width, _, err := xterm.GetSize(int(file.Fd())); err == nil && width > 20 {
			p.width = width
		}
	}
	return p
}

// Bar draws done out of total.
func (p *Progress) Bar(done, total int, label string) {
	const cells = 24
	if p.width == 0 || total <= 0 {
		return
	}
	filled := cells * min(done, total) / total
	bar := fmt.Sprintf("[%s%s] %d/%d %s", strings.Repeat("#", filled), strings.Repeat("-", cells-filled), done, total, text.Printable(label))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.bar = text.Clip(bar, p.width-4)
	_, _ = io.WriteString(p.w, "\r\x1b[K"+p.bar)
}

// Notef writes a line, unless it repeats the last one.
func (p *Progress) Notef(format string, args ...any) {
	note := text.Printable(fmt.Sprintf(format, args...))
	p.mu.Lock()
	defer p.mu.Unlock()
	if note != p.note {
		p.note = note
		p.clear()
		_, _ = io.WriteString(p.w, note+"\n")
	}
}

// Done removes the bar.
func (p *Progress) Done() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.clear()
}

func (p *Progress) clear() {
	if p.bar != "" {
		p.bar = ""
		_, _ = io.WriteString(p.w, "\r\x1b[K")
	}
}
