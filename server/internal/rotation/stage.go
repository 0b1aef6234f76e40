package rotation

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/authority"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

const defaultCALifetime = 10 * 365 * 24 * time.Hour

// Stage adds a CA to the trust bundle, and has the trusted CAs cross-sign it.
func (s *Steps) Stage(ctx context.Context, request *pb.StageCARequest, base *keyset.Snapshot, next *keyset.Keyset, plan *pb.Plan) error {
	chain, key, err := s.newCA(ctx, request)
	if err != nil {
		return err
	}
	ca, err := next.Stage(chain, key, s.Now())
	if err != nil {
		return err
	}
	plan.CaId, plan.Summary = string(ca.ID), "stage CA "+string(ca.ID)
	if ca.State == keyset.Previous {
		plan.Summary = "trust CA " + string(ca.ID) + " again"
		return nil
	}
	if key == (keyset.Key{}) {
		plans.Note(plan, "It has no key, so it is trusted but cannot be promoted.")
		return nil
	}
	s.crossSign(base, ca, plan)
	return nil
}

func (s *Steps) newCA(ctx context.Context, request *pb.StageCARequest) ([]*x509.Certificate, keyset.Key, error) {
	if imported := request.GetImported(); imported != nil {
		return s.importCA(imported)
	}
	lifetime := defaultCALifetime
	if request.GetLifetime() != nil {
		if lifetime = request.GetLifetime().AsDuration(); lifetime <= 0 {
			return nil, keyset.Key{}, refusal.New(refusal.BadRequest, "the CA's lifetime is not positive")
		}
	}
	signer, key, err := s.newKey(ctx, request)
	if err != nil {
		return nil, key, err
	}
	cert, err := authority.SelfSign(signer, lifetime, s.Now())
	if err != nil {
		return nil, key, refusal.New(refusal.StepNotPossible, "signing the new CA's certificate failed: %v", err)
	}
	return []*x509.Certificate{cert}, key, nil
}

func (s *Steps) newKey(ctx context.Context, request *pb.StageCARequest) (signer crypto.Signer, key keyset.Key, err error) {
	if kms, ok := request.GetSource().(*pb.StageCARequest_KmsKeyArn); ok {
		key.KMS = kms.KmsKeyArn
		if signer, err = s.Keeper.Keys.Open(ctx, key); err == nil {
			err = pkiutil.CheckKeyStrength(signer.Public())
		}
		if err != nil {
			return nil, key, refusal.New(refusal.BadRequest, "the KMS key cannot be used: %v", err)
		}
		return signer, key, nil
	}
	switch request.GetGenerate() {
	case pb.KeyType_KEY_TYPE_UNSPECIFIED, pb.KeyType_KEY_TYPE_P256:
		signer, err = pkiutil.GenerateKey()
	case pb.KeyType_KEY_TYPE_RSA2048:
		signer, err = rsa.GenerateKey(rand.Reader, 2048)
	case pb.KeyType_KEY_TYPE_RSA4096:
		signer, err = rsa.GenerateKey(rand.Reader, 4096)
	default:
		err = refusal.New(refusal.BadRequest, "the key type %d is unknown", request.GetGenerate())
	}
	if err != nil {
		return nil, key, err
	}
	encoded, err := pkiutil.EncodePrivateKey(signer)
	return signer, keyset.Key{Generated: string(encoded)}, err
}

func (s *Steps) importCA(imported *pb.ImportedCA) ([]*x509.Certificate, keyset.Key, error) {
	key := keyset.Key{File: imported.GetKeyFile()}
	certs, err := pkiutil.ParseCertificates(imported.GetCertificates())
	if err != nil {
		return nil, key, refusal.New(refusal.BadRequest, "the certificate file %v", err)
	}
	public := certs[0].PublicKey
	if key.File != "" {
		if !filepath.IsAbs(key.File) {
			return nil, key, refusal.New(refusal.BadRequest, "the key's path, %q, is not absolute", key.File)
		}
		signer, err := pkiutil.ReadPrivateKey(key.File)
		if err != nil {
			return nil, key, refusal.New(refusal.BadRequest, "on the server's host, %v", err)
		}
		public = signer.Public()
	}
	chain, err := pkiutil.SelectCA(certs, public, s.Now())
	if err != nil {
		return nil, key, refusal.New(refusal.BadRequest, "the certificate cannot be staged: %v", err)
	}
	return chain, key, nil
}

// crossSign has each trusted CA that can vouch for ca do so, and says why any cannot.
func (s *Steps) crossSign(base *keyset.Snapshot, ca *keyset.CA, plan *pb.Plan) {
	now, excluded := s.Now(), s.apiServerNames()
	signed := false
	for _, old := range base.Trusted() {
		key, err := base.Signer(old, now)
		switch {
		case keyset.Twins(old.Cert(), ca.Cert()):
			plans.Note(plan, "It has the name and key of CA %s, and needs no cross certificate from it.", old.ID)
		case err != nil:
			plans.Note(plan, "Not cross-signed: %v. Promotion will wait for verifiers that know only that CA.", err)
		case !keyset.AllowsDepth(old.Chain, 1):
			plans.Note(plan, "Not cross-signed: the path length limit of CA %s forbids it. Promotion will wait for verifiers that know only that CA.", old.ID)
		default:
			cross, err := authority.NewIssuer(old.Chain, key).CrossSign(ca.Cert(), excluded, now)
			if err != nil {
				plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "cross-signing", "CA "+string(old.ID)+" failed to sign: "+err.Error(), "try again")
				continue
			}
			ca.AddCross(old.ID, cross)
			signed = true
			plans.Note(plan, "Cross-signed by CA %s, for server auth only.", old.ID)
		}
	}
	switch {
	case !signed || len(excluded.IPs) > 0:
	case s.API != nil:
		plans.Block(plan, pb.BlockerKind_BLOCKER_KIND_CLUSTER, "services", "the API server's Service address is unknown, so the cross certificate cannot exclude it",
			"wait for the Kubernetes API, or set policy.serviceCIDRs")
	default:
		plans.Note(plan, "The cross certificate excludes the API server's Service names but not its address; policy.serviceCIDRs would supply that.")
	}
}

// apiServerNames are those by which pods reach the API server.
func (s *Steps) apiServerNames() policy.Names {
	facts := s.Cluster.Facts(policy.Orders{}, s.Now())
	names := policy.Names{DNS: []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}}
	for _, name := range facts.APIServer.DNS {
		if strings.HasPrefix(name, "kubernetes.default.svc.") && !slices.Contains(names.DNS, name) {
			names.DNS = append(names.DNS, name)
		}
	}
	for _, prefix := range slices.Concat(facts.ServiceCIDRs, s.Config.Policy.ServiceCIDRs) {
		// The Service takes the first address of a range.
		addr := prefix.Masked().Addr()
		if !prefix.IsSingleIP() {
			addr = addr.Next()
		}
		if !slices.Contains(names.IPs, addr) {
			names.IPs = append(names.IPs, addr)
		}
	}
	return names
}
