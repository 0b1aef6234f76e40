package keyset

import (
	"context"
	"crypto"
	"errors"
	"fmt"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// Keys opens the keys that a keyset refers to.
type Keys struct {
	// OpenRemote opens a key that a provider's key service holds.
	OpenRemote func(ctx context.Context, reference string) (crypto.Signer, error)
}

// Open returns a signer that is known to work.
func (k Keys) Open(ctx context.Context, key Key) (crypto.Signer, error) {
	switch {
	case key.File != "":
		return pkiutil.ReadPrivateKey(key.File)
	case key.KMS != "":
		return k.OpenRemote(ctx, key.KMS)
	case key.Generated != "":
		return pkiutil.ParsePrivateKey([]byte(key.Generated))
	}
	return nil, errors.New("it has no key")
}

// OpenFor opens a CA's key, and checks that it is that CA's.
func (k Keys) OpenFor(ctx context.Context, ca *CA) (crypto.Signer, error) {
	signer, err := k.Open(ctx, ca.Key)
	if err == nil && !pkiutil.SameKey(signer.Public(), ca.Cert().PublicKey) {
		err = fmt.Errorf("%s is not its key", ca.Key)
	}
	if err != nil {
		return nil, fmt.Errorf("the key of CA %s cannot be used: %w", ca.ID, err)
	}
	return signer, nil
}
