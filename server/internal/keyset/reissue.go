package keyset

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"time"
)

// reissueGrace is how long after its window an order still reaches a node that was off.
const reissueGrace = 7 * 24 * time.Hour

// LastTurn is how long after its turn an agent needs to hear of an order and carry it out.
const LastTurn = 2 * time.Minute

// A Reissue orders agents to replace certificates ahead of time.
type Reissue struct {
	ID string `json:"id"`
	// Nodes is empty for all nodes.
	Nodes           []string      `json:"nodes,omitempty"`
	StartedAt       time.Time     `json:"startedAt"`
	Within          time.Duration `json:"withinNanoseconds"`
	RestartKubelets bool          `json:"restartKubelets,omitempty"`
	MaxFailures     int           `json:"maxFailures"`
	// Halted says why the order stopped spreading, if it did.
	Halted string `json:"halted,omitempty"`
}

// Open reports whether the order, which may be nil, still spreads.
func (r *Reissue) Open(now time.Time) bool {
	return r != nil && r.Halted == "" && now.Before(r.StartedAt.Add(r.Within+reissueGrace))
}

// Turn returns when a node is due. It is a hash, so replicas agree without talking.
func (r *Reissue) Turn(node string) time.Time {
	if r.Within <= 0 {
		return r.StartedAt
	}
	sum := sha256.Sum256([]byte(r.ID + "/" + node))
	return r.StartedAt.Add(time.Duration(binary.BigEndian.Uint64(sum[:])>>1) % r.Within)
}

// Due reports whether a node should now replace the certificate that it got at issuedAt.
func (r *Reissue) Due(node string, issuedAt, now time.Time) bool {
	_, ordered := r.Reaches(node, issuedAt, now)
	return ordered && !now.Before(r.Turn(node))
}

// Reaches reports whether the order, which may be nil, covers the certificate that a node got at issuedAt, and by when its agent should have acted.
func (r *Reissue) Reaches(node string, issuedAt, now time.Time) (by time.Time, ordered bool) {
	if !r.Open(now) || (len(r.Nodes) > 0 && !slices.Contains(r.Nodes, node)) || issuedAt.After(r.StartedAt) {
		return by, false
	}
	return r.Turn(node).Add(LastTurn), true
}
