package install

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	storePrefix = "kubelet-server-"
	storeLink   = storePrefix + "current.pem"
)

// Store is a kubelet's certificate store: a link to a dated file that holds the chain, then the key.
type Store struct {
	Dir string
	// Resolve follows a link as the host would, since the kubelet writes absolute ones.
	Resolve    func(path string) (string, error)
	Checkpoint Checkpoint
}

func (s Store) String() string { return filepath.Join(s.Dir, storeLink) }

// LockFile implements Target.
func (s Store) LockFile() string { return filepath.Join(s.Dir, ".kubelet-ca.lock") }

// Read implements Target.
func (s Store) Read() (client.KeyPair, error) { return readPair(s.String(), s.String(), s.Resolve) }

func (s Store) current() string {
	target, _ := os.Readlink(s.String())
	return filepath.Base(target)
}

func isAgents(name string) bool {
	return strings.HasPrefix(strings.TrimPrefix(name, "."), storePrefix) && strings.Contains(name, "-agent-")
}

// Ours implements Target.
func (s Store) Ours() bool { return isAgents(s.current()) }

// Try implements Target.
func (s Store) Try() error { return cmp.Or(TryDir(s.Dir, 0o755), tryLink(s.String())) }

// Write implements Target.
func (s Store) Write(pair client.KeyPair) error {
	chain, key, err := encode(pair)
	if err != nil {
		return err
	}
	name := storePrefix + nameFor(pair.Chain[0]) + ".pem"
	return s.Checkpoint.run(
		func() error { return pkiutil.WriteFile(filepath.Join(s.Dir, name), append(chain, key...), 0o600) },
		func() error { return pkiutil.Symlink(name, s.String()) },
		s.Prune,
	)
}

// Reset empties the store. The kubelet then starts, and asks through the CSR API.
func (s Store) Reset() error {
	entry := s.current()
	if err := os.Remove(s.String()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// The entry goes too, whoever wrote it: it may hold another instance's key.
	return removeAll(s.Dir, func(name string) bool { return name == entry && strings.HasPrefix(name, storePrefix) })
}

// Prune leaves the kubelet's own entries alone.
func (s Store) Prune() error {
	current := s.current()
	return removeAll(s.Dir, func(name string) bool {
		return (isAgents(name) && name != current) || strings.HasPrefix(name, "."+storeLink)
	})
}
