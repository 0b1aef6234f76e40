package expiry

import (
	"cmp"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// issuers knows which of a host's CAs signed what. It goes by signature, since
// every kubeadm cluster calls its CA "kubernetes".
type issuers struct {
	all []*entry
	// signer has no entry for a root, or for a certificate whose CA is not on the host.
	signer map[*entry]*entry
}

func findIssuers(entries []*entry) issuers {
	is := issuers{signer: map[*entry]*entry{}}
	for _, e := range entries {
		if e.isAuthority() {
			is.all = append(is.all, e)
		}
	}
	for _, e := range entries {
		if e.cert == nil || e.selfSigned || pkiutil.IssuedBy(e.cert, e.cert) {
			continue
		}
		var candidates []*entry
		for _, ca := range is.all {
			if ca.cert != nil && pkiutil.IssuedBy(e.cert, ca.cert) {
				candidates = append(candidates, ca)
			}
		}
		if len(candidates) == 0 {
			continue
		}
		// A CA that was extended or cross-signed has several certificates. Verifiers
		// use the file that the layout names, and the best certificate in it.
		is.signer[e] = slices.MaxFunc(candidates, func(a, b *entry) int {
			return cmp.Or(
				compareBool(a.bundle == e.ca, b.bundle == e.ca),
				compareBool(!a.secondhand, !b.secondhand),
				a.cert.NotAfter.Compare(b.cert.NotAfter),
			)
		})
	}
	return is
}

// named returns the CA of that name, even if it is missing, or nil.
func (is issuers) named(name string) *entry {
	if i := slices.IndexFunc(is.all, func(ca *entry) bool { return ca.name == name }); i >= 0 {
		return is.all[i]
	}
	return nil
}

// holdsKey reports whether the key of ca lies beside any copy of it, as kOps keeps it.
func (is issuers) holdsKey(ca *entry) bool {
	return ca.keyed || ca.cert != nil && slices.ContainsFunc(is.all, func(other *entry) bool {
		return other.keyed && other.cert != nil && pkiutil.PinOf(other.cert) == pkiutil.PinOf(ca.cert)
	})
}

// chainEnd returns when the first of the CAs above e expires. e must have a signer.
func (is issuers) chainEnd(e *entry) time.Time {
	end := is.signer[e].cert.NotAfter
	// Two CAs may have signed each other.
	visited := map[*entry]bool{e: true}
	for ca := is.signer[e]; ca != nil && !visited[ca]; ca = is.signer[ca] {
		visited[ca] = true
		if ca.cert.NotAfter.Before(end) {
			end = ca.cert.NotAfter
		}
	}
	return end
}

func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}
