package pkiutil

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// ReadCertificates is ParseCertificates on a file. Errors name the file.
func ReadCertificates(path string) ([]*x509.Certificate, error) {
	return readFile(path, ParseCertificates)
}

// ReadPrivateKey is ParsePrivateKey on a file. Errors name the file.
func ReadPrivateKey(path string) (crypto.Signer, error) {
	return readFile(path, ParsePrivateKey)
}

func readFile[T any](path string, parse func([]byte) (T, error)) (parsed T, err error) {
	data, err := bounded.ReadInput(path, bounded.Small)
	if err != nil {
		return parsed, err
	}
	if parsed, err = parse(data); err != nil {
		return parsed, fmt.Errorf("%s %w", path, err)
	}
	return parsed, nil
}

// WriteFile replaces path with data, with exactly the mode perm. After a crash
// the file is whole, old or new; after a nil return it is new. It gives up on a disk that does not answer.
func WriteFile(path string, data []byte, perm fs.FileMode) error {
	data = bytes.Clone(data) // a write that was given up on may outlast this call
	return bounded.Do(path, func() error { return writeFile(path, data, perm) })
}

func writeFile(path string, data []byte, perm fs.FileMode) error {
	dir := filepath.Dir(path)
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(perm))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return syncDir(dir)
}

// Symlink makes path a link to target, as atomically and durably as WriteFile.
func Symlink(target, path string) error {
	return bounded.Do(path, func() error {
		if err := renameio.Symlink(target, path); err != nil {
			return err
		}
		return syncDir(filepath.Dir(path))
	})
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
