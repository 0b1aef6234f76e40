package agent

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/kubeletca/kubelet-ca/internal/host/hostnet"
)

// A contact notes whether any server is there. A connection alone does not show
// that, since a proxy with no server behind it accepts one and then closes it.
type contact struct {
	answered atomic.Bool
	open     atomic.Int32
}

// absent reports whether no server has answered, and none is about to. In a storm a connection queues at the server.
func (c *contact) absent() bool { return !c.answered.Load() && c.open.Load() == 0 }

func (n *situation) dial(ctx context.Context, network, address string) (net.Conn, error) {
	c := &n.contact
	dialer := net.Dialer{LocalAddr: hostnet.SourceFor(ctx, address, n.instance.private)}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	c.open.Add(1)
	return &watchedConn{Conn: conn, contact: c}, nil
}

type watchedConn struct {
	net.Conn
	contact *contact
	closed  sync.Once
}

func (w *watchedConn) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	if n > 0 {
		w.contact.answered.Store(true)
	}
	return n, err
}

func (w *watchedConn) Close() error {
	w.closed.Do(func() { w.contact.open.Add(-1) })
	return w.Conn.Close()
}
