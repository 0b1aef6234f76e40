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

func (k Keys) openFor(ctx context.Context, ca *CA) (crypto.Signer, error) {
	signer, err := k.Open(ctx, ca.Key)
	if err == nil && !pkiutil.SameKey(signer.Public(), ca.Cert().PublicKey) {
		return nil, fmt.Errorf("%s is not its key", ca.Key)
	}
	return signer, err
}

// CheckKeys opens the keys in files and in KMS anew. One that has gone since it was
// opened would otherwise show only at the next signature, or the next restart.
func (k *Keeper) CheckKeys(ctx context.Context) {
	s, lost := k.Current(), map[ID]error{}
	if s == nil {
		return
	}
	for _, ca := range s.Trusted() {
		if ca.Key.File != "" || ca.Key.KMS != "" {
			if _, err := k.Keys.openFor(ctx, ca); err != nil {
				lost[ca.ID] = unusableKey(ca, err)
			}
		}
	}
	k.lostKeys.Store(&lost)
}

// LostKey says why the last CheckKeys could not open a CA's key, if it could not.
func (k *Keeper) LostKey(id ID) error {
	if lost := k.lostKeys.Load(); lost != nil {
		return (*lost)[id]
	}
	return nil
}
