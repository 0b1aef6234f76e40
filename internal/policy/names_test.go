package policy_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/expect"
	"github.com/kubeletca/kubelet-ca/internal/inventory"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

func TestValidName(t *testing.T) {
	longest := strings.Repeat("a.", 126) + "a"
	for text, want := range map[string]bool{
		"a": true, "1.a-b": true, longest: true,
		longest + "a": false, strings.Repeat("a", 64): false, "": false, "a.": false, "a..b": false, "-a": false, "a-": false,
		"A": false, "*.a": false, "a b": false, "a\n": false, "10.0.0.1": false,
	} {
		if got := policy.ValidName(text); got != want {
			t.Errorf("ValidName(%q) = %t, want %t", text, got, want)
		}
	}
}

func TestATagNamesANodeOnlyIfAllOfItMatches(t *testing.T) {
	for tag, want := range map[string]bool{"worker-7": true, "db": true, "x.worker-7": false, "worker-7.x": false, "x.db": false, "worker-*": false} {
		s := newScene()
		s.NameTag.Pattern, s.instance.Tags["Name"] = parse[policy.Pattern]("worker-.|db"), tag
		if got := slices.Contains(s.NodeNames(&s.instance), tag); got != want {
			t.Errorf("the tag %q names the node: %t, want %t", tag, got, want)
		}
	}
}

func TestAMalformedNameFromEC2IsNoNodeName(t *testing.T) {
	s := newScene()
	s.NodeDomains, s.instance.PrivateDNSName = nil, "ip-10-0-0-1.a b"
	expect.Equal(t, s.NodeNames(&s.instance), []string{"ip-10-0-0-1", id})
}

func TestQueriesFindTheInstanceBehindAName(t *testing.T) {
	s := newScene()
	for node, want := range map[string]inventory.Query{
		id + ".corp.example": inventory.ByID(id), "ip-10-0-0-1": inventory.ByPrivateDNSName(name), "worker-7": inventory.ByTag("Name", "worker-7"),
	} {
		expect.Equal(t, s.Queries(node), []inventory.Query{want})
	}
	s.Region = "us-east-1"
	expect.Equal(t, s.Queries("ip-10-0-0-1"), []inventory.Query{inventory.ByPrivateDNSName("ip-10-0-0-1.ec2.internal")})
}

func TestAReservationCoversWhatItNamesAndNoMore(t *testing.T) {
	for _, tc := range []struct {
		reserved, san string
		want          refusal.Reason
	}{
		{"10.0.0.2", "10.0.0.2", refusal.NameReserved},
		{"::ffff:10.0.0.2", "10.0.0.2", refusal.NameReserved},
		{"10.0.0.2", "10.0.0.1", ""},
		{"*.corp.example", id + ".corp.example", refusal.NameReserved},
		{"*.orp.example", id + ".corp.example", ""},
		{"corp.example", id + ".corp.example", ""},
	} {
		s := newScene()
		s.ReservedNames = []policy.Reservation{parse[policy.Reservation](tc.reserved)}
		wantReason(t, tc.san+" with "+tc.reserved+" reserved", s.file(name, tc.san), tc.want)
	}
}

func TestATagCannotTakeAnAddonsOrALoopbackName(t *testing.T) {
	for _, tag := range []string{"adapter", "localhost.localdomain"} {
		s := newScene()
		s.instance.Tags["Name"] = tag
		_, err := s.issue(tag)
		wantReason(t, tag, err, refusal.NameReserved)
	}
}
