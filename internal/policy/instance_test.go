package policy_test

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/inventory"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/testpki"
)

const session = "arn:aws:sts::111122223333:assumed-role/node/" + id

func (s *scene) member() policy.Member {
	return testpki.Must(s.MemberNamed(name, []inventory.Instance{s.instance}))
}

func TestOnlyAWholeSessionARNIsAdmitted(t *testing.T) {
	for _, arn := range []string{"x" + session, session + "/x", session + "\n", "arn:aws:sts::111122223333:federated-user/node/" + id} {
		_, err := newScene().Admit(arn)
		wantReason(t, arn, err, refusal.RoleNotAllowed)
	}
}

func TestACallerIsOnlyTheInstanceThatItsSessionNames(t *testing.T) {
	for what, tc := range map[string]struct {
		change func(*inventory.Instance)
		want   refusal.Reason
	}{
		"that instance":                     {func(*inventory.Instance) {}, ""},
		"another instance":                  {func(in *inventory.Instance) { in.ID = "i-0000000000000000b" }, refusal.InstanceNotVisible},
		"in the cluster's other account":    {func(in *inventory.Instance) { in.Account = "999988887777" }, refusal.NotInCluster},
		"an instance that has no addresses": {func(in *inventory.Instance) { in.Primary = nil }, refusal.InstanceNotVisible},
	} {
		s := newScene()
		s.Roles = append(s.Roles, parse[policy.Role]("arn:aws:iam::999988887777:role/node"))
		tc.change(&s.instance)
		_, err := s.MemberFor(testpki.Must(s.Admit(session)), []inventory.Instance{s.instance})
		wantReason(t, what, err, tc.want)
	}
}

func TestANodeNameMustLeadToALiveInstanceThatHasIt(t *testing.T) {
	s := newScene()
	s.NameTag = policy.NameTag{}
	_, err := s.MemberNamed("worker-7", nil)
	wantReason(t, "a name that EC2 does not give", err, refusal.NodeNameNotBacked)
	_, err = s.MemberNamed("ip-10-0-0-1.other.example", []inventory.Instance{s.instance})
	wantReason(t, "its label in another domain", err, refusal.NodeNameNotBacked)
	s.instance.State = "terminated"
	_, err = s.MemberNamed(id, []inventory.Instance{s.instance})
	wantReason(t, "the ID of one that has ended", err, refusal.InstanceNotRunning)
}
