package history

import (
	"cmp"
	"encoding/json"
	"strconv"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// Decode returns as much of a record as has the right types.
func Decode(line []byte) *audit.Record {
	r := &audit.Record{}
	_ = json.Unmarshal(line, r) // `audit verify` reports a line that was edited
	return r
}

// Header returns the first row of a table of records.
func Header() []string {
	return []string{"TIME", "REPLICA", "EVENT", "DOOR", "NODE", "MACHINE", "DETAIL"}
}

// Cells returns a record's row.
func Cells(r *audit.Record) []string {
	return []string{text.Time(r.Time), r.Replica, string(r.Event), cmp.Or(string(r.Door), "-"), nodeIn(r), withClaim(cmp.Or(r.InstanceID, r.Machine), r.ClaimedID), summary(r)}
}

// nodeIn says which node a record is about, and marks what a caller only claimed.
func nodeIn(r *audit.Record) string {
	known, _ := strings.CutPrefix(r.Caller, policy.NodePrefix)
	if known == r.Caller {
		known = ""
	}
	known = cmp.Or(r.Node, known)
	if r.Change != nil {
		known = text.List(r.Change.Nodes, 3)
	}
	return withClaim(known, r.ClaimedNode)
}

func withClaim(known, claim string) string {
	switch {
	case claim == "":
		return cmp.Or(known, "-")
	case known == "":
		return "claimed " + strconv.Quote(claim)
	}
	return known + ", claimed " + strconv.Quote(claim)
}

// summary says in one line what happened.
func summary(r *audit.Record) string {
	var parts []string
	if c := r.Certificate; c != nil {
		what := map[audit.Usage]string{audit.ForClient: "client certificate ", audit.ForCA: "cross certificate "}[c.Usage]
		parts = append(parts, what+c.Serial+" from "+cmp.Or(c.Issuer, "CA "+c.CA)+", until "+text.Time(c.NotAfter))
		if r.Node == "" {
			parts = append(parts, "for "+c.Subject)
		}
	}
	if r.Event == audit.Approved {
		parts = append(parts, "the request "+r.Object+" for "+text.List(r.Names, 5))
	}
	if c := r.Change; c != nil {
		parts = append(parts, text.Clip(c.Summary, 300), "by "+r.Caller)
		if c.Forced {
			parts = append(parts, "forced")
		}
		if c.Reason != "" {
			parts = append(parts, "because "+strconv.Quote(c.Reason))
		}
	}
	if r.Reason != "" {
		parts = append(parts, string(r.Reason)+": "+r.Detail)
		if r.Node == "" && r.Caller+r.Source != "" {
			parts = append(parts, "from "+cmp.Or(r.Caller, r.Source))
		}
	}
	if r.Lost.Seq > 0 {
		parts = append(parts, "the log lacked its head, "+r.Lost.String())
	}
	for _, pruned := range r.Pruned {
		parts = append(parts, pruned.String())
	}
	return strings.Join(parts, ", ")
}
