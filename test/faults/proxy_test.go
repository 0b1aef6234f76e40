//go:build e2e

package faults

import (
	"context"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
)

// A proxy carries one replica's connections to the API servers, so that they can fail for that replica alone.
type proxy struct {
	*httptest.Server
	mu      sync.Mutex
	tunnels map[net.Conn]string // to their targets
	// broken says which targets fail. They hang if healed is set, until it closes.
	broken func(target string) bool
	healed chan struct{}
}

func startProxy() *proxy {
	p := &proxy{tunnels: map[net.Conn]string{}, broken: func(string) bool { return false }}
	p.Server = httptest.NewServer(p)
	return p
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	near, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	p.mu.Lock()
	p.tunnels[near] = r.Host
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.tunnels, near)
		_ = near.Close()
	}()
	far, err := new(net.Dialer).DialContext(context.Background(), "tcp", r.Host)
	if err != nil {
		return
	}
	defer func() { _ = far.Close() }()
	ended := make(chan struct{}, 2)
	go p.carry(near, io.MultiReader(strings.NewReader("HTTP/1.1 200 OK\r\n\r\n"), far), r.Host, ended)
	go p.carry(far, near, r.Host, ended)
	<-ended
}

func (p *proxy) carry(to io.Writer, from io.Reader, target string, ended chan<- struct{}) {
	defer func() { ended <- struct{}{} }()
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		p.mu.Lock()
		broken, healed := p.broken(target), p.healed
		p.mu.Unlock()
		if err != nil || (broken && healed == nil) {
			return
		} else if broken {
			<-healed
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// cut breaks the way to every API server, or only to the one in use.
func (p *proxy) cut(all, hang bool) (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	inUse := slices.Collect(maps.Values(p.tunnels))
	healed := make(chan struct{})
	if p.broken, p.healed = func(target string) bool { return all || slices.Contains(inUse, target) }, healed; !hang {
		p.healed = nil
		for conn := range p.tunnels {
			_ = conn.Close()
		}
	}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.broken = func(string) bool { return false }
		close(healed)
	}
}
