// Package plans fills in the plan that each change of the keyset returns: what the change does, and what holds it up.
package plans

import (
	"fmt"

	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// Block adds a reason why the change must wait.
func Block(plan *pb.Plan, kind pb.BlockerKind, name, problem, remedy string) *pb.Blocker {
	blocker := Blocker(kind, name, problem, remedy)
	plan.Blockers = append(plan.Blockers, blocker)
	return blocker
}

// Blocker returns such a reason, for the caller to add.
func Blocker(kind pb.BlockerKind, name, problem, remedy string) *pb.Blocker {
	return &pb.Blocker{Kind: kind, Name: Text(name), Problem: Text(problem), Remedy: Text(remedy)}
}

// Note adds something that the operator should know.
func Note(plan *pb.Plan, format string, args ...any) {
	plan.Notes = append(plan.Notes, Text(fmt.Sprintf(format, args...)))
}

// Text makes a kubelet's text fit for a message: protobuf refuses a string that is not UTF-8.
func Text(s string) string { return text.Clip(text.Printable(s), 512) }

// Count is a number of nodes, as a message holds it.
func Count(n int) uint32 { return uint32(n) } //nolint:gosec // No cluster has 2^32 nodes.
