package keyset

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

func (k *Keyset) validate() error {
	switch {
	case k.FormatVersion != FormatVersion:
		return errors.New("it has no format version")
	case k.Revision == 0:
		return errors.New("it has no revision")
	case slices.ContainsFunc(k.CAs, func(ca *CA) bool { return ca == nil || len(ca.Chain) == 0 }):
		return errors.New("a CA has no certificate")
	case len(k.In(Active)) != 1:
		return fmt.Errorf("%d CAs are active", len(k.In(Active)))
	case len(k.In(Staged)) > 1:
		return errors.New("several CAs are staged")
	case k.Reissue != nil && k.Reissue.Within < 0:
		return errors.New("the reissue order's window is negative")
	}
	for _, ca := range k.CAs {
		if err := k.validateCA(ca); err != nil {
			return fmt.Errorf("CA %q: %w", ca.ID, err)
		}
	}
	return nil
}

func (k *Keyset) validateCA(ca *CA) error {
	switch {
	case ca.ID != idOf(ca.Cert()):
		return errors.New("its certificate does not match its ID")
	case k.Get(ca.ID) != ca:
		return errors.New("it is listed twice")
	case !slices.Contains([]State{Staged, Active, Previous, Retired}, ca.State):
		return fmt.Errorf("its state is %q", ca.State)
	case ca.State == Active && ca.Key == Key{}:
		return errors.New("it is active and has no key")
	case !slices.Contains([]Key{{File: ca.Key.File}, {KMS: ca.Key.KMS}, {Generated: ca.Key.Generated}}, ca.Key):
		return errors.New("it has several keys")
	}
	if ca.Key.Generated != "" {
		key, err := pkiutil.ParsePrivateKey([]byte(ca.Key.Generated))
		if err != nil || !pkiutil.SameKey(key.Public(), ca.Cert().PublicKey) {
			return errors.New("its key is unreadable or not its own")
		}
	}
	for _, cross := range ca.Cross {
		by := k.Get(cross.By)
		if by == nil || len(cross.Certificate) != 1 || !pkiutil.IssuedBy(cross.Certificate[0], by.Cert()) ||
			!pkiutil.SameKey(cross.Certificate[0].PublicKey, ca.Cert().PublicKey) {
			return fmt.Errorf("its cross certificate by %q is not one", cross.By)
		}
	}
	return nil
}
