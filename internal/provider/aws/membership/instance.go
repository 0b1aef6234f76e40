package membership

import (
	"net/netip"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
)

// State is an instance's lifecycle state.
type State string

// Live reports whether the instance is pending or running.
func (s State) Live() bool { return s == "pending" || s == "running" }

// Gone reports whether the instance can never run again.
func (s State) Gone() bool { return s == "shutting-down" || s == "terminated" }

// An Instance is what EC2 says of one.
type Instance struct {
	ID, Account, VPC string
	State            State
	// Launched is the first launch, which a stop and start does not move.
	Launched       time.Time
	Tags           map[string]string
	PrivateDNSName string
	PublicDNSNames []string
	// Primary has each interface's primary IPv4, first IPv6 and public address, in device order.
	Primary []netip.Addr
	// Secondary has the other addresses. Pods use these, so they come and go.
	Secondary []netip.Addr
}

// StatusOf sums up the instances that have had a Node's name or ID.
func StatusOf(found []Instance) machine.Status {
	if len(found) == 0 {
		return machine.Status{Presence: machine.Unlisted}
	}
	status := machine.Status{Presence: machine.Gone}
	for i := range found {
		if in := &found[i]; !in.State.Gone() && (status.Presence == machine.Gone || in.Launched.Before(status.FirstStart)) {
			status = machine.Status{Presence: machine.Exists, FirstStart: in.Launched}
		}
	}
	return status
}
