package keyset

import (
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// HoldsKeys reports whether the keyset itself has any CA's key in it.
func (k *Keyset) HoldsKeys() bool {
	return slices.ContainsFunc(k.CAs, func(c *CA) bool { return c.Key.InKeyset() }) || (k.Request != nil && k.Request.Key.InKeyset())
}

// CheckKeyless says why a server with no key cannot leave the signing to whoever holds signer's.
func (k *Keyset) CheckKeyless(signer *x509.Certificate) error {
	const advice = "go back to the caSource that you had, and rotate to the cluster CA first (docs/approve-only.md)"
	isSigner := func(c *CA) bool { return pkiutil.SameKey(c.Cert().PublicKey, signer.PublicKey) }
	switch {
	case k.HoldsKeys():
		return fmt.Errorf("caSource is none, but the keyset holds a CA's key; %s", advice)
	case k.Active().HasKey() && !isSigner(k.Active()):
		return fmt.Errorf("caSource is none, but the CA that signs is %s, and not the cluster's; %s", k.Active().ID, advice)
	case !slices.ContainsFunc(k.Trusted(), isSigner):
		return fmt.Errorf("the cluster's CA, %s, is not in the bundle", IDOf(signer))
	}
	return nil
}

// Follow makes the cluster's new CA the active one, with no key. The old one stays trusted until it is retired.
func (k *Keyset) Follow(signer *x509.Certificate, now time.Time) error {
	if k.Active().HasKey() || k.Get(IDOf(signer)) != nil {
		return impossible("the keyset has a key of its own, or knows CA %s already", IDOf(signer))
	}
	next, err := k.Stage([]*x509.Certificate{signer}, Key{}, now)
	if err != nil {
		return err
	}
	k.Active().enter(Previous, now)
	next.enter(Active, now)
	return nil
}

// GiveKey says where the key of the active CA is, which had none.
func (k *Keyset) GiveKey(cert *x509.Certificate, key Key) error {
	active := k.Active()
	if active.HasKey() || !pkiutil.SameKey(active.Cert().PublicKey, cert.PublicKey) {
		return impossible("CA %s has a key already, or %s is not its key", active.ID, key)
	}
	active.Key = key
	k.SettleFormat()
	return nil
}

// NamesKeyFileOf reports whether the active CA is signer, with its key in a file.
func (k *Keyset) NamesKeyFileOf(signer *x509.Certificate) bool {
	return k.Active().Key.File != "" && pkiutil.SameKey(k.Active().Cert().PublicKey, signer.PublicKey)
}

// DropKeyFile undoes GiveKey, so that the keyset can follow the cluster's CA.
func (k *Keyset) DropKeyFile(signer *x509.Certificate) error {
	if !k.NamesKeyFileOf(signer) {
		return impossible("CA %s is not the cluster's, or its key is in no file", k.Active().ID)
	}
	k.Active().Key = Key{}
	k.SettleFormat()
	return nil
}
