package issuance

import (
	"crypto"
	"crypto/x509"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

// A Signer has a grant signed by the right CA, if the clock is right, and counts the result.
type Signer struct {
	keeper       *keyset.Keeper
	recorder     *Recorder
	clockProblem func() error
}

// NewSigner returns a Signer. clockProblem says why the keeper's clock is known to be wrong, if it is.
func NewSigner(keeper *keyset.Keeper, recorder *Recorder, clockProblem func() error) *Signer {
	return &Signer{keeper: keeper, recorder: recorder, clockProblem: clockProblem}
}

// Issued is a certificate that is in the audit log.
type Issued struct {
	// Chain is leaf first.
	Chain []*x509.Certificate
	// Keyset is the one that it was signed under.
	Keyset *keyset.Snapshot
}

// Sign signs with the active CA.
func (s *Signer) Sign(grant policy.Grant, record *audit.Record) (Issued, error) {
	keys, err := s.keeper.Require()
	if err != nil {
		return Issued{}, err
	}
	if err := s.checkClock(); err != nil {
		return Issued{}, err
	}
	leaf, err := s.SignWith(keys, keys.Active(), grant, record)
	if err != nil {
		return Issued{}, err
	}
	return Issued{Chain: append([]*x509.Certificate{leaf}, keys.ActiveChain(s.keeper.Now())...), Keyset: keys}, nil
}

// checkClock comes before any certificate for another. A kubelet would keep one that is not yet valid, and never ask again.
func (s *Signer) checkClock() error {
	if err := s.clockProblem(); err != nil {
		return refusal.New(refusal.ClockSkew, "the server's clock is wrong").Because(err)
	}
	return nil
}

// SignWith signs with one of the keyset's CAs.
func (s *Signer) SignWith(keys *keyset.Snapshot, by *keyset.CA, grant policy.Grant, record *audit.Record) (*x509.Certificate, error) {
	issuer, err := keys.Issuer(by, s.keeper.Now())
	if err != nil {
		return nil, refusal.New(refusal.SignerUnavailable, "the server's CA cannot sign").Because(err)
	}
	return s.signAs(issuer, grant, record)
}

func (s *Signer) signAs(issuer *ca.Issuer, grant policy.Grant, record *audit.Record) (*x509.Certificate, error) {
	now := s.keeper.Now()
	leaf, err := issuer.Sign(grant, s.recorder.audit, record, now)
	if err != nil {
		return nil, err
	}
	s.recorder.issued(record, leaf)
	if issuer.NotAfter().Before(now.Add(grant.Lifetime())) {
		s.recorder.cutShort(record, issuer.ID(), issuer.NotAfter())
	}
	return leaf, nil
}

// CrossSign has by, one of the keyset's CAs, vouch for another. The certificate excludes the API server's names.
func (s *Signer) CrossSign(keys *keyset.Snapshot, by *keyset.CA, other *x509.Certificate, apiServer policy.Names, record *audit.Record) (*x509.Certificate, error) {
	if err := s.checkClock(); err != nil {
		return nil, err
	}
	now := s.keeper.Now()
	issuer, err := keys.Issuer(by, now)
	if err != nil {
		return nil, refusal.New(refusal.SignerUnavailable, "CA %s could not sign the cross certificate", by.ID).Because(err)
	}
	cross, err := issuer.CrossSign(other, apiServer, s.recorder.audit, record, now)
	if err != nil {
		return nil, err
	}
	s.recorder.issued(record, cross)
	return cross, nil
}

// NewOwnRequest makes a key and its request, for a certificate that the server gets for itself or for an add-on.
func NewOwnRequest() (crypto.Signer, policy.Request, error) {
	key, err := pkiutil.GenerateKey()
	if err != nil {
		return nil, policy.Request{}, err
	}
	request, err := policy.BareRequest(key)
	return key, request, err
}

// Approve records a grant that kube-controller-manager is to sign. The caller approves the request only then.
func (s *Signer) Approve(grant policy.Grant, record *audit.Record) error {
	if err := s.checkClock(); err != nil {
		return err
	}
	entry := *record
	entry.Event = audit.Approved
	entry.Node = grant.Node()
	entry.Names = grant.Names().Strings()
	if err := s.recorder.audit.Write(entry); err != nil {
		return audit.Unavailable(err)
	}
	s.recorder.log.Info("approving", "requestID", entry.RequestID, "csr", entry.Object, "node", entry.Node)
	return nil
}
