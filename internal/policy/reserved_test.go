package policy_test

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
)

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
