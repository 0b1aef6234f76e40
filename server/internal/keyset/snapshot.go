package keyset

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
)

// A Snapshot is a keyset with the issuers whose keys this replica could open. It never changes.
type Snapshot struct {
	*Keyset
	issuers  map[ID]*ca.Issuer
	problems map[ID]error
	// chain saves each issuance the signature checks that LeafChain makes.
	chain []*x509.Certificate
}

// newSnapshot keeps the issuers of old, which may be nil, and tries to open the rest.
func newSnapshot(ctx context.Context, k *Keyset, old *Snapshot, keys ca.Keys, now time.Time) *Snapshot {
	s := &Snapshot{Keyset: k, issuers: map[ID]*ca.Issuer{}, problems: map[ID]error{}, chain: k.LeafChain(k.Active(), now)}
	for _, trusted := range k.Trusted() {
		switch {
		case old.hasOpened(trusted):
			s.issuers[trusted.ID] = old.issuers[trusted.ID]
		case trusted.HasKey():
			issuer, err := trusted.Open(ctx, keys)
			if err != nil {
				s.problems[trusted.ID] = err
				continue
			}
			s.issuers[trusted.ID] = issuer
		}
	}
	return s
}

// hasOpened reports whether the snapshot, which may be nil, has an issuer with the CA's present key and path.
func (s *Snapshot) hasOpened(c *CA) bool {
	if s == nil || s.issuers[c.ID] == nil {
		return false
	}
	was := s.Get(c.ID)
	return was.Key == c.Key && slices.EqualFunc(was.Path(), c.Path(), (*x509.Certificate).Equal)
}

// Issuer returns what signs for a CA, if this replica can sign with it now.
func (s *Snapshot) Issuer(c *CA, now time.Time) (*ca.Issuer, error) {
	switch {
	case !now.Before(c.NotAfter()):
		return nil, fmt.Errorf("CA %s expired at %s", c.ID, text.Time(c.NotAfter()))
	case now.Before(c.Cert().NotBefore):
		return nil, fmt.Errorf("CA %s is not valid until %s", c.ID, text.Time(c.Cert().NotBefore))
	case s.problems[c.ID] != nil:
		return nil, s.problems[c.ID]
	case c.State == Active && !c.HasKey():
		return nil, fmt.Errorf("CA %s has had no key so far; it needs caSource: files, with that CA's key in caKey", c.ID)
	case s.issuers[c.ID] == nil:
		return nil, fmt.Errorf("CA %s has no key", c.ID)
	}
	return s.issuers[c.ID], nil
}

// ActiveChain returns what follows a leaf that is signed now.
func (s *Snapshot) ActiveChain(now time.Time) []*x509.Certificate {
	if slices.ContainsFunc(s.chain, func(cert *x509.Certificate) bool { return now.After(cert.NotAfter) }) {
		return s.LeafChain(s.Active(), now)
	}
	return s.chain
}

// Outdated reports whether a certificate that the server keeps for itself or an
// add-on should be replaced: it is not this CA's, was signed while the clock
// was ahead, or is two thirds through its life.
func (c *CA) Outdated(leaf *x509.Certificate, now time.Time) bool {
	if !pkiutil.IssuedBy(leaf, c.Cert()) || now.Before(leaf.NotBefore) {
		return true
	}
	// One that ends with its CA cannot be bettered.
	issued := names.IssuedAt(leaf)
	return leaf.NotAfter.Before(c.NotAfter()) && now.After(issued.Add(leaf.NotAfter.Sub(issued)*2/3))
}
