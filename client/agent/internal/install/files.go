package install

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const currentLink = "current"

// Files is a kubelet's tlsCertFile and tlsPrivateKeyFile. Two renames are not
// atomic, so both are links through one directory link, and that is swapped:
//
//	kubelet.crt -> .kubelet.crt.d/current/tls.crt
//	kubelet.key -> .kubelet.crt.d/current/tls.key
//	.kubelet.crt.d/current -> 2026-01-02-15-04-05-agent-1a2b3c4d
type Files struct {
	Cert, Key string
	// Resolve follows a link as the host would.
	Resolve    func(path string) (string, error)
	Checkpoint Checkpoint
}

func (f Files) String() string { return f.Cert }

func (f Files) dir() string {
	return filepath.Join(filepath.Dir(f.Cert), "."+filepath.Base(f.Cert)+".d")
}

// LockFile implements Target.
func (f Files) LockFile() string { return filepath.Join(filepath.Dir(f.Cert), ".kubelet-ca.lock") }

// Read implements Target.
func (f Files) Read() (client.KeyPair, error) { return readPair(f.Cert, f.Key, f.Resolve) }

// Ours implements Target. In file mode nothing else renews.
func (f Files) Ours() bool { return true }

// linkTarget is relative, so that it holds wherever the host's root is mounted.
func (f Files) linkTarget(path string) (string, error) {
	name := "tls.crt"
	if path == f.Key {
		name = "tls.key"
	}
	return filepath.Rel(filepath.Dir(path), filepath.Join(f.dir(), currentLink, name))
}

func (f Files) linked(path string) bool {
	want, wantErr := f.linkTarget(path)
	have, err := os.Readlink(path)
	return wantErr == nil && err == nil && have == want
}

// Try implements Target.
func (f Files) Try() error {
	return cmp.Or(TryDir(filepath.Dir(f.Cert), 0o755), TryDir(filepath.Dir(f.Key), 0o700), tryLink(f.Cert), tryLink(f.Key))
}

// Write implements Target.
func (f Files) Write(pair client.KeyPair) error {
	if !f.linked(f.Cert) || !f.linked(f.Key) {
		// Put the old pair behind the links first, so that each path can become a link without changing what it holds.
		if old, err := f.Read(); err == nil {
			if err := f.swapTo(old); err != nil {
				return err
			}
		}
	}
	if err := f.swapTo(pair); err != nil {
		return err
	}
	return f.Checkpoint.run(f.Prune)
}

func (f Files) swapTo(pair client.KeyPair) error {
	chain, key, err := encode(pair)
	if err != nil {
		return err
	}
	if f.Cert == f.Key {
		key = append(chain, key...) //nolint:gocritic // One file holds both.
	}
	name := nameFor(pair.Chain[0])
	generation := filepath.Join(f.dir(), name)
	link := func(path string) func() error {
		return func() error {
			target, err := f.linkTarget(path)
			if err != nil || f.linked(path) {
				return err
			}
			return pkiutil.Symlink(target, path)
		}
	}
	return f.Checkpoint.run(
		func() error {
			return errors.Join(os.MkdirAll(generation, 0o755), os.MkdirAll(filepath.Dir(f.Key), 0o700))
		},
		func() error { return pkiutil.WriteFile(filepath.Join(generation, "tls.key"), key, 0o600) },
		func() error { return pkiutil.WriteFile(filepath.Join(generation, "tls.crt"), chain, 0o644) },
		func() error { return pkiutil.Symlink(name, filepath.Join(f.dir(), currentLink)) },
		link(f.Key),
		link(f.Cert),
	)
}

// Reset writes a self-signed placeholder, since a kubelet does not start without its tlsCertFile.
func (f Files) Reset() error {
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "kubelet-ca placeholder"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return err
	}
	return f.Write(client.KeyPair{Chain: []*x509.Certificate{cert}, Key: key})
}

// Prune implements Target.
func (f Files) Prune() error {
	current, _ := os.Readlink(filepath.Join(f.dir(), currentLink))
	return removeAll(f.dir(), func(name string) bool { return name != currentLink && name != current })
}
