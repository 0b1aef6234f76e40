package rotation

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/ca"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

const defaultCALifetime = 10 * 365 * 24 * time.Hour

// FirstKeyset returns a keyset with the CA that the config names. An error that waiting cannot cure wraps keyset.ErrBadSeed.
func FirstKeyset(ctx context.Context, c *serverconfig.Config, keys ca.Keys, now time.Time) (*keyset.Keyset, error) {
	if c.CASource == serverconfig.FromFiles {
		if c.CAKey == "" {
			return nil, fmt.Errorf("%w: caKey is empty; give the CA's key, or set caSource to generate or kms", keyset.ErrBadSeed)
		}
		issuer, err := ca.Load(c.CACert, c.CAKey, now)
		if err != nil {
			return nil, fmt.Errorf("%w: %w; to start with no key file, set caSource to generate or kms", keyset.ErrBadSeed, err)
		}
		keyFile, err := filepath.Abs(c.CAKey)
		return keyset.New(issuer.Path(), keyset.Key{File: keyFile}, now), err
	}
	fresh, err := keys.New(ctx, pb.KeyType_KEY_TYPE_P256, c.CAKMSKey)
	if err != nil {
		return nil, err
	}
	// caCert is usually the cluster CA's, and is then of no use here.
	certs, _ := pkiutil.ReadCertificates(c.CACert)
	if slices.ContainsFunc(certs, func(cert *x509.Certificate) bool { return pkiutil.SameKey(cert.PublicKey, fresh.Public()) }) {
		chain, err := pkiutil.SelectCA(certs, fresh.Public(), now)
		if err != nil {
			return nil, fmt.Errorf("%w: %s: %w", keyset.ErrBadSeed, c.CACert, err)
		}
		return keyset.New(chain[:1], fresh.Key, now), nil
	}
	cert, err := fresh.SelfSign(defaultCALifetime, now)
	if err != nil {
		return nil, fmt.Errorf("signing the first CA's certificate: %w", err)
	}
	return keyset.New([]*x509.Certificate{cert}, fresh.Key, now), nil
}

func (s *Steps) newCA(ctx context.Context, request *pb.StageCARequest, next *keyset.Keyset, plan *pb.Plan) ([]*x509.Certificate, keyset.Key, error) {
	if imported := request.GetImported(); imported != nil {
		return s.importCA(ctx, imported, next, plan)
	}
	lifetime := defaultCALifetime
	if request.GetLifetime() != nil {
		if lifetime = request.GetLifetime().AsDuration(); lifetime <= 0 {
			return nil, keyset.Key{}, refusal.New(refusal.BadRequest, "the CA's lifetime is not positive")
		}
	}
	if kms, ok := request.GetSource().(*pb.StageCARequest_KmsKeyArn); ok && kms.KmsKeyArn == "" {
		return nil, keyset.Key{}, errNoARN()
	}
	fresh, err := s.Keeper.Keys.New(ctx, request.GetGenerate(), request.GetKmsKeyArn())
	if err != nil {
		return nil, keyset.Key{}, err
	}
	cert, err := fresh.SelfSign(lifetime, s.Now())
	if err != nil {
		return nil, keyset.Key{}, refusal.New(refusal.StepNotPossible, "signing the new CA's certificate failed: %v", err)
	}
	return []*x509.Certificate{cert}, fresh.Key, nil
}

// errNoARN keeps a caller who asked for KMS from getting a generated key.
func errNoARN() error { return refusal.New(refusal.BadRequest, "the KMS key's ARN is empty") }

// importCA completes next's pending request, if the certificate is for that.
func (s *Steps) importCA(ctx context.Context, imported *pb.ImportedCA, next *keyset.Keyset, plan *pb.Plan) ([]*x509.Certificate, keyset.Key, error) {
	key := keyset.Key{File: imported.GetKeyFile(), KMS: imported.GetKmsKeyArn()}
	certs, err := pkiutil.ParseCertificates(imported.GetCertificates())
	if err != nil {
		return nil, key, refusal.New(refusal.BadRequest, "the certificate file %v", err)
	}
	if key == (keyset.Key{}) {
		key = heldKeyFor(certs, next)
	}
	public, err := s.publicKeyOf(ctx, key, certs)
	if err != nil {
		return nil, key, err
	}
	chain, err := pkiutil.SelectCA(certs, public, s.Now())
	if err != nil {
		return nil, key, refusal.New(refusal.BadRequest, "the certificate cannot be staged: %v", err)
	}
	if next.Request.IsFor(chain[0]) {
		next.SetRequest(nil)
		plans.Note(plan, "It completes the request from `kubelet-ca ca csr`.")
	}
	switch {
	case pkiutil.IssuedBy(chain[0], chain[0]):
	case !imported.GetTrustIssuers():
		chain = chain[:1]
		plans.Note(plan, "It is an intermediate, and its issuers are not trusted. A verifier built on OpenSSL must allow partial chains.")
	case len(chain) == 1:
		return nil, key, refusal.New(refusal.BadRequest, "its issuers are to be trusted, but the file lacks the certificate of %q", chain[0].Issuer)
	default:
		plans.Note(plan, "Its issuers join the bundle, so verifiers will accept as a kubelet any server under %q.", chain[len(chain)-1].Subject)
	}
	return chain, key, nil
}

// heldKeyFor returns the key of the pending request that certs answer, or of the trusted CA that they renew, if there is one.
func heldKeyFor(certs []*x509.Certificate, k *keyset.Keyset) keyset.Key {
	if slices.ContainsFunc(certs, k.Request.IsFor) {
		return k.Request.Key
	}
	renewal := lowest(certs)
	if slices.ContainsFunc(k.CAs, func(held *keyset.CA) bool { return held.Cert().Equal(renewal) }) {
		return keyset.Key{}
	}
	for _, held := range k.Trusted() {
		if held.HasKey() && pkiutil.SameKey(held.Cert().PublicKey, renewal.PublicKey) {
			return held.Key
		}
	}
	return keyset.Key{}
}

// lowest returns the first of certs that issued no other.
func lowest(certs []*x509.Certificate) *x509.Certificate {
	return certs[max(0, slices.IndexFunc(certs, func(cert *x509.Certificate) bool {
		return !slices.ContainsFunc(certs, func(other *x509.Certificate) bool { return !keyset.Twins(other, cert) && pkiutil.IssuedBy(other, cert) })
	}))]
}

// publicKeyOf says which of certs is the CA: the key's or, with no key, the lowest.
func (s *Steps) publicKeyOf(ctx context.Context, key keyset.Key, certs []*x509.Certificate) (crypto.PublicKey, error) {
	switch {
	case key == keyset.Key{}:
		return lowest(certs).PublicKey, nil
	case key.File != "" && key.KMS != "":
		return nil, refusal.New(refusal.BadRequest, "name a key's file or a KMS key, but not both")
	case key.File != "" && !filepath.IsAbs(key.File):
		return nil, refusal.New(refusal.BadRequest, "the key's path, %q, is not absolute", key.File)
	}
	public, err := s.Keeper.Keys.Public(ctx, key)
	if err != nil {
		return nil, refusal.New(refusal.BadRequest, "on the server's host, %v", err)
	}
	return public, nil
}
