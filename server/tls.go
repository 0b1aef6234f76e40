package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/server/internal/issuance"
)

var errNoIdentity = errors.New("the server has no TLS certificate yet")

// tlsIdentity is the server's own certificate. Its key exists only in memory.
type tlsIdentity struct {
	atomic.Pointer[tls.Certificate]
}

func (i *tlsIdentity) config() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if cert := i.Load(); cert != nil {
				return cert, nil
			}
			return nil, errNoIdentity
		},
		// Admins may present one. AdminService verifies it; nothing else looks.
		ClientAuth: tls.RequestClientCert,
		// A resumed session would skip the checks that a rotation changes.
		SessionTicketsDisabled: true,
	}
}

// check returns why a node could not verify the certificate now, if it could not.
func (i *tlsIdentity) check(now time.Time) error {
	cert := i.Load()
	if cert == nil {
		return errNoIdentity
	}
	if leaf := cert.Leaf; now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		return fmt.Errorf("the server's TLS certificate is valid only from %s to %s", text.Time(leaf.NotBefore), text.Time(leaf.NotAfter))
	}
	return nil
}

// renewIdentity replaces the certificate when it is due, and keeps its chain in step with the keyset.
func (s *Server) renewIdentity(context.Context) error {
	if s.config.Keyless() {
		return s.renewOwnIdentity()
	}
	keys := s.keeper.Current()
	if keys == nil {
		return nil // the keeper says why, and wakes us when it has one
	}
	if s.clock.Judge().Wrong() {
		return nil // the certificate that it has is better than one by this clock, and the clock check says why
	}
	now := s.env.Now()
	ca := keys.HandshakeCA(now)
	var cert tls.Certificate
	if old := s.identity.Load(); old != nil && !ca.Outdated(old.Leaf, now) {
		cert = *old
	} else {
		key, request, err := issuance.NewOwnRequest()
		if err != nil {
			return err
		}
		if cert.Leaf, err = s.signer.SignWith(keys, ca, policy.GrantServer(request), audit.Begin(audit.Server)); err != nil {
			return withCause(err)
		}
		cert.PrivateKey = key
	}
	cert.Certificate = append([][]byte{cert.Leaf.Raw}, rpc.EncodeChain(keys.HandshakeChain(ca, now))...)
	s.identity.Store(&cert)
	return nil
}

// withCause is a refusal as the operator should see it, not a caller.
func withCause(err error) error { return errors.Join(err, errors.Unwrap(err)) }
