package server

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/version"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/server/internal/health"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
	"github.com/kubeletca/kubelet-ca/server/internal/publish"
	"github.com/kubeletca/kubelet-ca/server/internal/rotation"
)

func (s *Server) leases() replica.Leases {
	return replica.Leases{Client: s.api.Client, Namespace: s.config.Namespace}
}

// status is what this replica says of itself.
func (s *Server) status(ctx context.Context) *replica.Status {
	now, c := s.env.Now(), &s.config
	status := &replica.Status{
		Name: c.Replica, Address: s.advertised(ctx), Version: version.String(), CSRMode: string(c.CSR.Mode),
		BundleFile: c.BundleFile(), PolicyHash: c.PolicyHash(), Sources: s.sources, KeysetFormat: keyset.NewestFormat, Agents: s.roster.Agents(now),
		Join: s.joinStatus(), Keyless: c.Keyless(), Started: s.started,
	}
	status.Problems = s.monitor.Problems()
	status.CanIssue = len(status.Problems.Blocking()) == 0
	if keys := s.keeper.Current(); keys != nil {
		status.Revision, status.ActiveCA = keys.Revision, string(keys.Active().ID)
		status.ActiveCAExpires = keys.Active().NotAfter()
		status.InheritedIssuer = rotation.InheritedIssuer(keys.Keyset)
		status.BundleWrittenAt = publish.WrittenAt(c.BundleFile(), keys.Keyset)
		if !c.Keyless() {
			s.addTrials(ctx, status, keys)
		}
	}
	return status
}

// addTrials says which CAs this replica can sign with.
func (s *Server) addTrials(ctx context.Context, status *replica.Status, keys *keyset.Snapshot) {
	signerFails := len(status.Problems.Of(replica.PartSigner).Tried()) > 0
	// A trial is quick, and a report that left it out would hold a promotion up.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for _, ca := range keys.Trusted() {
		_, err := keys.Issuer(ca, s.env.Now())
		if ca.State == keyset.Active && signerFails {
			continue // the signer's problem is this CA's
		}
		if err == nil {
			err = s.trials.Result(ctx, ca)
		}
		if err == nil {
			status.UsableCAs = append(status.UsableCAs, string(ca.ID))
		} else if ca.State != keyset.Previous && ca.HasKey() {
			status.Problems = append(status.Problems, replica.Problem{Part: replica.PartTrial, Cause: health.Describe(err)})
		}
	}
}

// report renews this replica's Lease. Its date is the best time known, since commands go by that.
func (s *Server) report(ctx context.Context) error {
	status := s.status(ctx)
	status.Sees = s.observer.Renewing(status.Name)
	// Until then, it may claim more credit than it has.
	asked := s.witnessesAsked.Load()
	verdict := s.clock.Judge()
	if asked {
		status.Clock = &verdict.Own
	}
	return s.leases().Report(ctx, status, verdict.Now)
}

func (s *Server) withdraw(ctx context.Context) {
	_ = s.leases().Withdraw(ctx, s.config.Replica) // otherwise it runs out
}

func (s *Server) pruneLeases(ctx context.Context) error {
	return s.observer.Prune(ctx, s.clock.Judge().Now)
}

// advertised returns where the admin CLI can reach this replica.
func (s *Server) advertised(ctx context.Context) string {
	if _, _, err := net.SplitHostPort(s.config.Advertise); err == nil {
		return s.config.Advertise
	}
	host, port, _ := net.SplitHostPort(s.Addr().String())
	if s.config.Advertise != "" {
		host = s.config.Advertise
	} else if s.api != nil && net.ParseIP(host).IsUnspecified() {
		host = cmp.Or(s.hostAddress(ctx, port), host)
	}
	return net.JoinHostPort(host, port)
}

// hostAddress returns the address that faces the API server or, if that is loopback, the address of this replica's Node.
func (s *Server) hostAddress(ctx context.Context, port string) (host string) {
	if api, err := url.Parse(s.api.Host); err == nil && api.Host != "" {
		// Connecting a UDP socket sends nothing.
		if conn, err := new(net.Dialer).DialContext(ctx, "udp", net.JoinHostPort(api.Hostname(), port)); err == nil {
			host, _, _ = net.SplitHostPort(conn.LocalAddr().String())
			_ = conn.Close()
		}
	}
	if node, found := s.view.Node(s.config.Replica); found && net.ParseIP(host).IsLoopback() {
		return cmp.Or(node.Host(fleet.ByIP()), host)
	}
	return host
}

// replicas returns the replicas that may be alive. This one is always among them, and up to date.
func (s *Server) replicas(ctx context.Context) (all []replica.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	self := s.status(ctx)
	all = []replica.Status{*self}
	var sightings []replica.Sighting
	if s.api != nil {
		sightings, err = s.observer.Look(ctx)
	}
	for i := range sightings {
		other := &sightings[i]
		if other.Name == self.Name {
			continue
		}
		other.MayBeGone = !other.Renewed
		all = append(all, other.Status)
	}
	slices.SortFunc(all, func(a, b replica.Status) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}
