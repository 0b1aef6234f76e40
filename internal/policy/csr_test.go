package policy_test

import (
	"cmp"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// wantReason takes the empty reason to mean no error.
func wantReason(t *testing.T, what string, err error, want refusal.Reason) {
	t.Helper()
	if refusal.ReasonOf(err) != want || (err == nil) != (want == "") {
		t.Errorf("%s: got the error %v, want %s", what, err, cmp.Or(want, "none"))
	}
}

func TestANodeFilesOnlyForItsOwnServingCertificate(t *testing.T) {
	for what, tc := range map[string]struct {
		change func(*policy.APIRequest)
		want   refusal.Reason
	}{
		"its own":                  {func(*policy.APIRequest) {}, ""},
		"all of a kubelet's usage": {func(f *policy.APIRequest) { f.Usages = append(f.Usages, "digital signature", "key encipherment") }, ""},
		"by another node":          {func(f *policy.APIRequest) { f.Username += "0" }, refusal.RequesterMismatch},
		"by a user of that name":   {func(f *policy.APIRequest) { f.Username = name }, refusal.RequesterMismatch},
		"from outside the group":   {func(f *policy.APIRequest) { f.Groups = []string{"system:masters"} }, refusal.RequesterMismatch},
		"with no subject":          {func(f *policy.APIRequest) { f.Username, f.CSR = policy.NodePrefix, csrFor("", "10.0.0.1") }, refusal.RequesterMismatch},
		"with client auth":         {func(f *policy.APIRequest) { f.Usages = append(f.Usages, "client auth") }, refusal.UsageNotAllowed},
		"without server auth":      {func(f *policy.APIRequest) { f.Usages = []string{"digital signature"} }, refusal.UsageNotAllowed},
		"with no SAN":              {func(f *policy.APIRequest) { f.CSR = csrFor(name) }, refusal.BadCSR},
		"with no CSR":              {func(f *policy.APIRequest) { f.CSR = []byte("garbage") }, refusal.BadCSR},
	} {
		f := asked(policy.NodePrefix+name, name, "10.0.0.1")
		tc.change(f)
		_, err := policy.CheckNodeRequest(f)
		wantReason(t, what, err, tc.want)
	}
}

func TestAKubeletGetsOnlyWhatEC2AssignsToIt(t *testing.T) {
	for san, want := range map[string]refusal.Reason{
		"10.0.0.2": "", id: "", "10.0.0.9": refusal.SANNotBacked, "ip-10-0-0-9": refusal.SANNotBacked, "db.corp.example": refusal.SANNotBacked,
	} {
		wantReason(t, san, newScene().file(name, "10.0.0.1", san), want)
	}
}

func TestAKubeletsGrantIsForTheInstanceThatItNames(t *testing.T) {
	s := newScene()
	checked := testpki.Must(policy.CheckNodeRequest(asked(policy.NodePrefix+"ip-10-0-0-9", "ip-10-0-0-9", "10.0.0.1")))
	_, err := s.GrantKubelet(s.member(), checked, &s.facts)
	wantReason(t, "another node's request with this instance", err, refusal.NodeNameNotBacked)
}
