package ca

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// Keys opens the keys that a keyset refers to. The zero Keys opens all but those of a key service.
type Keys struct {
	openRemote func(ctx context.Context, reference string) (crypto.Signer, error)
	closed     bool
}

// NoKeys returns Keys that open nothing, whatever a keyset refers to.
func NoKeys() Keys { return Keys{closed: true} }

// NewKeys returns Keys that can use the environment's key service.
func NewKeys(env *serverconfig.Environment) Keys { return Keys{openRemote: env.OpenKey} }

// Open returns the issuer for a CA's key, if that is the key of the first certificate of path.
func (k Keys) Open(ctx context.Context, key Key, path []*x509.Certificate) (*Issuer, error) {
	signer, err := k.open(ctx, key)
	if err != nil {
		return nil, err
	}
	if !pkiutil.SameKey(signer.Public(), path[0].PublicKey) {
		return nil, fmt.Errorf("%s is not its key", key)
	}
	return &Issuer{path: slices.Clone(path), key: signer}, nil
}

// Public returns the public half of a key.
func (k Keys) Public(ctx context.Context, key Key) (crypto.PublicKey, error) {
	signer, err := k.open(ctx, key)
	if err != nil {
		return nil, err
	}
	return signer.Public(), nil
}

func (k Keys) open(ctx context.Context, key Key) (crypto.Signer, error) {
	switch {
	case k.closed:
		return nil, errors.New("this server uses no key, since caSource is none")
	case key.File != "":
		return pkiutil.ReadPrivateKey(key.File)
	case key.KMS != "" && k.openRemote == nil:
		return nil, errors.New("this server has no key service")
	case key.KMS != "":
		return k.openRemote(ctx, key.KMS)
	case key.Generated != Sealed{}:
		return key.Generated.open()
	}
	return nil, errors.New("it has no key")
}

// Load returns the issuer in a CA's files, if it can sign now.
func Load(certFile, keyFile string, now time.Time) (*Issuer, error) {
	path, key, err := pkiutil.LoadCA(certFile, keyFile, now)
	if err != nil {
		return nil, err
	}
	return &Issuer{path: path, key: key}, nil
}
