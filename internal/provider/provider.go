// Package provider is all that the server asks of the platform that its machines run on.
//
// Each folder below this one is a provider, or an inventory of machines. Only those folders may use a
// cloud's SDK on the server's behalf. internal/cli/servercmd chooses the provider, and the server never learns which.
package provider

import (
	"context"
	"crypto"
	"errors"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A Provider is one platform.
type Provider interface {
	machine.Inventory
	Verifier
	// OpenKey returns a signer for a key that the provider's key service holds, once it has signed with it.
	OpenKey(ctx context.Context, reference string) (crypto.Signer, error)
	// CheckInventory looks a machine up as a request would, and returns why that failed, if it did.
	CheckInventory(ctx context.Context) error
	// CheckVerifier does the same for a proof. It also returns the provider's time if it learned that, even with an error.
	CheckVerifier(ctx context.Context) (time.Time, error)
	// Region says where the provider looks for machines.
	Region() string
}

// ErrOutage is in the error of a key's signature if the key service failed, as against refusing to use that key.
var ErrOutage = errors.New("the key service is unavailable")

// A Verifier checks the identity proof that an agent sends. Its errors are refusals.
type Verifier interface {
	// Screen makes the checks that cost nothing. A stranger may be calling, so it tells nothing of the config.
	// It may also return a SignFor, if the proof says that the caller can sign again.
	Screen(proof *pb.IdentityProof, now time.Time) (Claim, error)
}

// A SignFor is no refusal. It names the host for which the caller should sign its proof again.
type SignFor string

func (s SignFor) Error() string { return "the proof should be signed for " + string(s) }

// A Claim is a screened proof. Calling it asks the provider who signed the proof
// for this cluster and this CSR, and refuses anyone who does not have a node's credentials.
type Claim func(ctx context.Context, cluster string, csr []byte) (machine.Caller, error)

// An Outcome is how a call to a provider ended. Its values are a metric's labels.
type Outcome string

// The outcomes. Rejected means that the provider answered, and said no to a caller's proof.
const (
	OK        Outcome = "ok"
	Rejected  Outcome = "rejected"
	Throttled Outcome = "throttled"
	Failed    Outcome = "error"
)

// An Observer is told of each call to one of a provider's services.
type Observer func(service string, outcome Outcome)
