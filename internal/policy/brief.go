package policy

import (
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

// BriefLifetime is the most that a replica which cannot read the keyset adds to any node's time.
const BriefLifetime = 24 * time.Hour

// tideOver is for a replica that cannot see whether the machine has been denied. It renews only a certificate that is past
// half of its life, or lacks one of the machine's names. The caller chooses which certificate to show, so the limit that counts is the lifetime.
func tideOver(m *machine.Machine, grant Grant, keys []HeldKey, now time.Time) (Grant, error) {
	held := slices.DeleteFunc(slices.Clone(keys), func(key HeldKey) bool { return !key.servesFor(m) })
	var left time.Duration
	if len(held) > 0 {
		newest := slices.MaxFunc(held, func(a, b HeldKey) int { return a.NotAfter.Compare(b.NotAfter) })
		left = newest.NotAfter.Sub(now)
		complete := checkSubset(Names{DNS: []string{grant.Node()}, IPs: grant.names.IPs}, newest.Names, m.ID) == nil
		if complete && left > now.Sub(newest.IssuedAt) {
			return Grant{}, refusal.New(refusal.KeysetUnavailable, "the server cannot see whether %s is denied, and its certificate is not yet due", m.ID)
		}
	}
	// A renewal must not leave the node with less time than it had.
	grant.lifetime = min(grant.lifetime, max(BriefLifetime, left))
	return grant, nil
}
