package keyset

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

func (k *Keyset) validate() error {
	switch {
	case k.FormatVersion < firstFormat:
		return errors.New("it has no format version")
	case k.FormatVersion < k.neededFormat():
		return fmt.Errorf("it has a request, untrusted issuers or an active CA with no key, which format version %d cannot hold", k.FormatVersion)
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
	if k.Request != nil {
		if err := k.Request.validate(); err != nil {
			return fmt.Errorf("the request: %w", err)
		}
	}
	return nil
}

func (k *Keyset) validateCA(ca *CA) error {
	switch {
	case ca.ID != IDOf(ca.Cert()):
		return errors.New("its certificate does not match its ID")
	case k.Get(ca.ID) != ca:
		return errors.New("it is listed twice")
	case !slices.Contains([]State{Staged, Active, Previous, Retired}, ca.State):
		return fmt.Errorf("its state is %q", ca.State)
	}
	if err := ca.Key.Check(ca.Cert().PublicKey); err != nil {
		return err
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
