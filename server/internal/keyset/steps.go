package keyset

import (
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// The steps here keep the document sound, and no flag overrides them. Whether a
// step is safe for the cluster is a matter for the admin service's gates.

func impossible(format string, args ...any) error {
	return refusal.New(refusal.StepNotPossible, format, args...)
}

// Find returns the CA whose ID starts with prefix.
func (k *Keyset) Find(prefix string) (*CA, error) {
	matches := slices.DeleteFunc(slices.Clone(k.CAs), func(ca *CA) bool { return !strings.HasPrefix(string(ca.ID), prefix) })
	if len(matches) != 1 {
		return nil, impossible("%d CAs have an ID that starts with %q", len(matches), prefix)
	}
	return matches[0], nil
}

// TouchBundle records that the bundle changed.
func (k *Keyset) TouchBundle(now time.Time) {
	if !now.After(k.BundleChangedAt) {
		now = k.BundleChangedAt.Add(time.Millisecond)
	}
	k.BundleChangedAt = now.UTC()
}

func (c *CA) enter(state State, now time.Time) { c.State, c.StateChangedAt = state, now.UTC() }

// checkStage refuses while another CA is staged.
func (k *Keyset) checkStage() error {
	if staged := k.In(Staged); len(staged) > 0 {
		return impossible("CA %s is already staged; promote or retire it first", staged[0].ID)
	}
	return nil
}

// Stage adds a CA to the bundle. A retired CA's certificate without a key restores trust, not signing.
func (k *Keyset) Stage(chain []*x509.Certificate, key Key, now time.Time) (*CA, error) {
	ca := k.Get(IDOf(chain[0]))
	state := Staged
	switch {
	case ca != nil && ca.State != Retired:
		return nil, impossible("CA %s is already %s", ca.ID, ca.State)
	case ca != nil && key == Key{}:
		state = Previous
	default:
		if err := k.checkStage(); err != nil {
			return nil, err
		}
	}
	if ca == nil {
		ca = &CA{ID: IDOf(chain[0])}
		k.CAs = append(k.CAs, ca)
	} else {
		k.rejoin(ca)
	}
	k.TouchBundle(now)
	ca.Chain = chain
	ca.Key = key
	ca.TrustedSince = k.BundleChangedAt
	ca.CrossDropped = false
	if len(chain) > 1 {
		ca.Issuers = nil
	}
	ca.enter(state, now)
	k.SettleFormat()
	return ca, nil
}

// DropIssuers takes the issuers of ca, which is one of k's, out of the bundle.
func (k *Keyset) DropIssuers(ca *CA, now time.Time) error {
	switch {
	case ca.State == Retired:
		return impossible("CA %s is retired, so it puts nothing in the bundle", ca.ID)
	case len(ca.Chain) == 1:
		return impossible("CA %s has no issuers in the bundle", ca.ID)
	}
	ca.Chain, ca.Issuers = ca.Chain[:1], ca.Path()[1:]
	k.TouchBundle(now)
	k.SettleFormat()
	return nil
}

// AddCross records a cross certificate, in place of any by the same CA.
func (c *CA) AddCross(by ID, cert *x509.Certificate) {
	c.Cross = append(slices.DeleteFunc(c.Cross, func(x Cross) bool { return x.By == by }), Cross{By: by, Certificate: Certificates{cert}})
}

// Promote makes ca, which is one of k's, the CA that signs.
func (k *Keyset) Promote(ca *CA, now time.Time) error {
	switch {
	case ca.State == Active || ca.State == Retired:
		return impossible("CA %s is %s", ca.ID, ca.State)
	case !ca.HasKey():
		return impossible("CA %s has no key, so it can be trusted but cannot sign", ca.ID)
	case now.After(ca.NotAfter()):
		return impossible("CA %s expired at %s", ca.ID, text.Time(ca.NotAfter()))
	}
	k.Active().enter(Previous, now)
	ca.enter(Active, now)
	k.SettleFormat()
	return nil
}

// Retire takes ca, which is one of k's, out of the bundle and forgets its key.
// A CA that is already retired can still have its cross certificates dropped.
func (k *Keyset) Retire(ca *CA, dropCross bool, now time.Time) error {
	switch {
	case ca.State == Active:
		return impossible("CA %s is active; promote another first", ca.ID)
	case ca.State == Retired && (ca.CrossDropped || !dropCross):
		return impossible("CA %s is already retired", ca.ID)
	case ca.State != Retired:
		ca.enter(Retired, now)
		k.TouchBundle(now)
	}
	ca.Key, ca.CrossDropped = Key{}, dropCross
	return nil
}

// Forget removes a retired CA, which is one of k's, and the cross certificates that it signed.
func (k *Keyset) Forget(ca *CA) error {
	if ca.State != Retired {
		return impossible("CA %s is %s, and only a retired CA can be forgotten", ca.ID, ca.State)
	}
	k.CAs = slices.DeleteFunc(k.CAs, func(other *CA) bool { return other == ca })
	for _, other := range k.CAs {
		other.Cross = slices.DeleteFunc(other.Cross, func(x Cross) bool { return x.By == ca.ID })
	}
	k.SettleFormat()
	return nil
}
