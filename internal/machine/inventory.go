package machine

import "context"

// An Inventory answers questions about the cluster's machines. It answers each one afresh, because a
// machine that has ended may have left its name and address to another. Its errors are refusals.
type Inventory interface {
	// ByCaller returns the machine of a caller whose identity has been verified.
	ByCaller(ctx context.Context, caller Caller) (*Machine, error)
	// ByNodeName returns the one live machine that has a node name. idHint is the ID that its kubelet
	// claims, and may be empty. It may help to find the machine, and is never evidence of the name.
	ByNodeName(ctx context.Context, node, idHint string) (*Machine, error)
	// Owns reports whether a machine of this inventory could have a node name, now or later.
	Owns(node string) bool
	// PresenceOf says whether a Node's machine still exists.
	PresenceOf(ctx context.Context, node, idHint string) Presence
}

// A Caller is someone who has proved that they hold a node's credentials.
type Caller struct {
	// Name is the provider's name for the caller, as the audit log records it.
	Name      string
	MachineID string
}

// Presence is whether a machine exists.
type Presence int

const (
	// Unknown means that the inventory could not be asked, or does not own the name.
	Unknown Presence = iota
	// Unlisted means that the inventory has no such machine. It may be too new to be listed, or long gone.
	Unlisted
	// Gone means that the machine can never run again.
	Gone
	// Exists means that it runs, or may run again.
	Exists
)
