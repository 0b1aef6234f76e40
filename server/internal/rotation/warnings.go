package rotation

import (
	"fmt"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/plans"
)

const (
	// crossWarning matches the shipped alert.
	crossWarning = 90 * 24 * time.Hour
	// roomWarning is how many rotations ahead the limit on CAs is announced.
	roomWarning = 4
)

// Warnings returns what works today, and needs attention.
func Warnings(k *keyset.Keyset, now time.Time) []string {
	all := endingCrosses(k, k.Active(), now)
	for _, ca := range k.Trusted() {
		if len(ca.Chain) > 1 {
			all = append(all, plans.Text(fmt.Sprintf("the issuers of CA %s are in the bundle, so verifiers accept as a kubelet any server under %q; "+
				"`kubelet-ca ca drop-issuers %s` ends that", ca.ID, ca.Chain[len(ca.Chain)-1].Subject, ca.ID)))
		}
	}
	if len(k.CAs) > keyset.MaxCAs-roomWarning {
		all = append(all, fmt.Sprintf("the keyset holds %d CAs, and no new one is staged beyond %d; %s", len(k.CAs), keyset.MaxCAs, k.HowToShrink()))
	}
	return all
}

func endingCrosses(k *keyset.Keyset, signer *keyset.CA, now time.Time) (warnings []string) {
	crossedUntil := k.CrossedUntil(signer, now)
	for _, ca := range k.CAs {
		if end, crossed := crossedUntil[ca.ID]; crossed && end.Sub(now) < crossWarning {
			warnings = append(warnings, fmt.Sprintf("a verifier or agent that trusts only CA %s stops working at %s, when a cross certificate expires; "+
				"give them the current bundle, then retire and forget that CA", ca.ID, text.Time(end)))
		}
	}
	return warnings
}

// noteEndingCrosses is for a rotation away from a CA that is about to expire, which by itself does not save those who depend on that CA.
func noteEndingCrosses(k *keyset.Keyset, signer *keyset.CA, now time.Time, plan *pb.Plan) {
	for _, warning := range endingCrosses(k, signer, now) {
		plans.Note(plan, "Warning: %s.", warning)
	}
}
