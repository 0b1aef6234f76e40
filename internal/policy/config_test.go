package policy_test

import (
	"encoding"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/expect"
	"github.com/kubeletca/kubelet-ca/internal/policy"
)

// A rule that was misread would admit or reserve something other than the operator meant.
func TestAMalformedRuleIsAnError(t *testing.T) {
	for text, into := range map[string]encoding.TextUnmarshaler{
		"arn:aws:iam::111122223333:instance-profile/node": new(policy.Role),
		"x arn:aws:iam::111122223333:role/node":           new(policy.Role),
		"arn:aws:iam::111122223333:role/node*":            new(policy.Role),
		"=owned":                                          new(policy.Tag),
		"*.example":                                       new(policy.Domain),
		"a)|(b":                                           new(policy.Pattern),
		"10.0.0.0/33":                                     new(policy.Reservation),
		"a.*.example":                                     new(policy.Reservation),
		"/name":                                           new(policy.ObjectName),
		"namespace/a:b":                                   new(policy.ObjectName),
		"off":                                             new(policy.SourceAddress),
	} {
		if into.UnmarshalText([]byte(text)) == nil {
			t.Errorf("%q was accepted as a %T", text, into)
		}
	}
}

func TestRulesThatDoNotFitTogetherAreAnError(t *testing.T) {
	pattern := parse[policy.Pattern]("a")
	expect.OK(t, (&policy.Config{NameTag: policy.NameTag{Key: "Name", Pattern: pattern}, VPCs: []string{"vpc-1"}}).Validate())
	expect.Error(t, (&policy.Config{NameTag: policy.NameTag{Key: "Name", Pattern: parse[policy.Pattern]("")}}).Validate(), "both key and pattern")
	expect.Error(t, (&policy.Config{NameTag: policy.NameTag{Pattern: pattern}}).Validate(), "both key and pattern")
	expect.Error(t, (&policy.Config{VPCs: []string{"subnet-1"}}).Validate(), "not a VPC ID")
}
