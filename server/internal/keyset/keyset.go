// Package keyset is the one document that says which CAs are trusted, which
// signs, and what the operator has ordered; and the stores that hold it.
// It carries generated keys sealed, and only package ca can open them.
package keyset

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/kube/bundle"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text/textfile"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A reader refuses fields that it would drop, so a new field needs a new format. A keyset is
// written in the oldest format that can hold it, so that an upgrade can be rolled back.
const (
	firstFormat = 1
	// RequestFormat adds the field request.
	RequestFormat = 2
	// issuersFormat adds a CA's field issuers.
	issuersFormat = 3
	// keylessFormat lets the active CA have no key.
	keylessFormat = 4
	// NewestFormat is the newest that this release reads.
	NewestFormat = keylessFormat
)

func (k *Keyset) neededFormat() int {
	switch {
	case slices.ContainsFunc(k.CAs, func(ca *CA) bool { return ca != nil && ca.State == Active && !ca.HasKey() }):
		return keylessFormat
	case slices.ContainsFunc(k.CAs, func(ca *CA) bool { return ca != nil && len(ca.Issuers) > 0 }):
		return issuersFormat
	case k.Request != nil:
		return RequestFormat
	}
	return firstFormat
}

// SettleFormat moves the keyset to the oldest format that can hold it.
func (k *Keyset) SettleFormat() { k.FormatVersion = k.neededFormat() }

// ErrUnreadable marks a keyset that is damaged or too new. Such a keyset is never overwritten.
var ErrUnreadable = errors.New("refusing to use or overwrite it")

// A Keyset is never changed once it is shared: a change is made on a Clone.
type Keyset struct {
	FormatVersion int    `json:"formatVersion"`
	Revision      uint64 `json:"revision"`
	// BundleChangedAt only rises, so agents can order the bundles of replicas that lag.
	BundleChangedAt time.Time `json:"bundleChangedAt"`
	// CAs is oldest first, but see rejoin. Retired ones stay until they are forgotten, to verify key proofs and to lead old user data to today's CA.
	CAs     []*CA         `json:"cas"`
	Orders  policy.Orders `json:"orders,omitzero"`
	Reissue *Reissue      `json:"reissue,omitempty"`
	// Request is changed only through SetRequest.
	Request *Request `json:"request,omitempty"`
}

// State is where a CA is in its life.
type State string

// The states of a CA. All but Retired are in the bundle.
const (
	Staged   State = "staged"
	Active   State = "active"
	Previous State = "previous"
	Retired  State = "retired"
)

// An ID is the start of the SHA-256 of a CA's certificate.
type ID string

// IDOf returns the ID that cert has, or would have, in a keyset.
func IDOf(cert *x509.Certificate) ID { return ID(bundle.ID(cert)) }

// A CA is one certificate authority.
type CA struct {
	ID             ID        `json:"id"`
	State          State     `json:"state"`
	StateChangedAt time.Time `json:"stateChangedAt"`
	// TrustedSince is when it last joined the bundle.
	TrustedSince time.Time `json:"trustedSince"`
	// Chain is its certificate, then those of any issuers that are trusted with it.
	Chain Certificates `json:"chain"`
	// Issuers follow Chain, and are not trusted. They are sent along, for the peers that know only one of them.
	Issuers Certificates `json:"issuers,omitempty"`
	Key     Key          `json:"key,omitzero"`
	// Cross has the certificates that other CAs signed for this one.
	Cross []Cross `json:"cross,omitempty"`
	// CrossDropped keeps the cross certificates that this CA signed out of kubelets' chains.
	CrossDropped bool `json:"crossDropped,omitempty"`
}

// Cert returns the CA's own certificate.
func (c *CA) Cert() *x509.Certificate { return c.Chain[0] }

// Path returns its certificate, then those of all its known issuers, trusted or not.
func (c *CA) Path() []*x509.Certificate { return slices.Concat(c.Chain, c.Issuers) }

// InheritsIssuers reports whether its issuers are trusted only because the first CA's file held them.
// Every other CA was staged, which sets TrustedSince.
func (c *CA) InheritsIssuers() bool { return len(c.Chain) > 1 && c.TrustedSince.IsZero() }

// NotAfter returns when the CA stops working, which an issuer of its own may bring forward.
func (c *CA) NotAfter() time.Time {
	return slices.MinFunc(c.Path(), func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }).NotAfter
}

// A Cross is a cross certificate.
type Cross struct {
	By          ID           `json:"by"`
	Certificate Certificates `json:"certificate"`
}

// Certificates are PEM in JSON.
type Certificates []*x509.Certificate

// MarshalText implements encoding.TextMarshaler.
func (c Certificates) MarshalText() ([]byte, error) { return pkiutil.EncodeCertificates(c...), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Certificates) UnmarshalText(data []byte) (err error) {
	if *c, err = pkiutil.ParseCertificates(data); err != nil {
		return fmt.Errorf("a PEM field %w", err)
	}
	return nil
}

// New returns a first keyset. It trusts only the first certificate of path, and not the issuers that follow.
func New(path []*x509.Certificate, key Key, now time.Time) *Keyset {
	now = now.UTC()
	k := &Keyset{Revision: 1, BundleChangedAt: now, CAs: []*CA{{
		ID: IDOf(path[0]), State: Active, StateChangedAt: now, Chain: path[:1], Issuers: path[1:], Key: key,
	}}}
	k.SettleFormat()
	return k
}

// Parse reads a stored keyset. Its errors wrap ErrUnreadable, and read on from the keyset's name.
func Parse(data []byte) (*Keyset, error) {
	damaged := func(err error) error { return fmt.Errorf("is damaged (%w); %w", err, ErrUnreadable) }
	data = textfile.Normalize(data)
	var header struct {
		FormatVersion int `json:"formatVersion"`
	}
	if err := json.Unmarshal(data, &header); err != nil {
		return nil, damaged(err)
	}
	if header.FormatVersion > NewestFormat {
		return nil, fmt.Errorf("has format version %d, and this release reads up to %d; %w", header.FormatVersion, NewestFormat, ErrUnreadable)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	var k Keyset
	if err := decoder.Decode(&k); err != nil {
		return nil, damaged(err)
	}
	if err := k.validate(); err != nil {
		return nil, damaged(err)
	}
	return &k, nil
}

// MarshalWithKeys returns the stored form, which holds any generated keys. It refuses a keyset that Parse would.
func (k *Keyset) MarshalWithKeys() ([]byte, error) {
	if err := k.validate(); err != nil {
		return nil, fmt.Errorf("the keyset is not valid: %w", err)
	}
	data, err := json.MarshalIndent(k.forStorage(), "", "  ")
	return append(data, '\n'), err
}

func (k *Keyset) forStorage() *Keyset {
	stored := k.Clone()
	for _, c := range stored.CAs {
		c.Key = c.Key.ForStorage()
	}
	if k.Request != nil {
		stored.Request = new(*k.Request)
		stored.Request.Key = k.Request.Key.ForStorage()
	}
	return stored
}

// Clone returns a copy that may be changed. Certificates and the request are shared, since nothing changes them.
func (k *Keyset) Clone() *Keyset {
	clone := *k
	clone.CAs = make([]*CA, len(k.CAs))
	for i, ca := range k.CAs {
		copied := *ca
		copied.Cross = slices.Clone(ca.Cross)
		clone.CAs[i] = &copied
	}
	clone.Orders = policy.Orders{Allowed: slices.Clone(k.Orders.Allowed), Denied: slices.Clone(k.Orders.Denied)}
	if k.Reissue != nil {
		clone.Reissue = new(*k.Reissue)
	}
	return &clone
}

// Get returns the CA with the ID, or nil.
func (k *Keyset) Get(id ID) *CA {
	if i := k.index(id); i >= 0 {
		return k.CAs[i]
	}
	return nil
}

func (k *Keyset) index(id ID) int {
	return slices.IndexFunc(k.CAs, func(ca *CA) bool { return ca.ID == id })
}

// In returns the CAs that are in any of states.
func (k *Keyset) In(states ...State) []*CA {
	return slices.DeleteFunc(slices.Clone(k.CAs), func(ca *CA) bool { return !slices.Contains(states, ca.State) })
}

// Active returns the CA that signs.
func (k *Keyset) Active() *CA { return k.In(Active)[0] }

// InheritingIssuers returns the first CA if it is in the bundle and inherits its issuers, and otherwise nil.
func (k *Keyset) InheritingIssuers() *CA {
	for _, ca := range k.Trusted() {
		if ca.InheritsIssuers() {
			return ca
		}
	}
	return nil
}

// Trusted returns the CAs of the bundle.
func (k *Keyset) Trusted() []*CA { return k.In(Staged, Active, Previous) }
