package membership_test

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	id   = "i-0123456789abcdef0"
	name = "ip-10-0-0-1.us-west-2.compute.internal"
)

func parse[T any, P interface {
	*T
	UnmarshalText([]byte) error
}](text string) (value T) {
	if err := P(&value).UnmarshalText([]byte(text)); err != nil {
		panic(err)
	}
	return value
}

// A scene is a cluster's rules, and an instance that meets them.
type scene struct {
	membership.Rules
	instance membership.Instance
}

func newScene() *scene {
	return &scene{
		membership.Rules{
			Cluster: "prod", Region: "us-west-2", Roles: []membership.Role{parse[membership.Role]("arn:aws:iam::111122223333:role/node")},
			NodeDomains: []machine.Domain{"corp.example"}, NameTag: membership.NameTag{Key: "Name", Pattern: parse[membership.Pattern]("[a-z0-9.-]+")},
		},
		membership.Instance{
			ID: id, Account: "111122223333", State: "running", PrivateDNSName: name,
			Tags: map[string]string{"kubernetes.io/cluster/prod": "owned"}, Primary: []netip.Addr{netip.MustParseAddr("10.0.0.1")},
		},
	}
}

func (s *scene) nodeNames() []string {
	return testpki.Must(s.MemberNamed(id, []membership.Instance{s.instance})).NodeNames()
}

// wantReason takes the empty reason to mean no error.
func wantReason(t *testing.T, what string, err error, want refusal.Reason) {
	t.Helper()
	if refusal.ReasonOf(err) != want || (err == nil) != (want == "") {
		t.Errorf("%s: got the error %v, want %s", what, err, cmp.Or(want, "none"))
	}
}

const session = "arn:aws:sts::111122223333:assumed-role/node/" + id

func TestOnlyAWholeSessionARNIsAdmitted(t *testing.T) {
	for _, arn := range []string{"x" + session, session + "/x", session + "\n", "arn:aws:sts::111122223333:federated-user/node/" + id} {
		_, err := newScene().Admit(arn)
		wantReason(t, arn, err, refusal.RoleNotAllowed)
	}
}

func TestACallerIsOnlyTheInstanceThatItsSessionNames(t *testing.T) {
	for what, tc := range map[string]struct {
		change func(*membership.Instance)
		want   refusal.Reason
	}{
		"that instance":                     {func(*membership.Instance) {}, ""},
		"another instance":                  {func(in *membership.Instance) { in.ID = "i-0000000000000000b" }, refusal.InstanceNotVisible},
		"in the cluster's other account":    {func(in *membership.Instance) { in.Account = "999988887777" }, refusal.NotInCluster},
		"an instance that has no addresses": {func(in *membership.Instance) { in.Primary = nil }, refusal.InstanceNotVisible},
	} {
		s := newScene()
		s.Roles = append(s.Roles, parse[membership.Role]("arn:aws:iam::999988887777:role/node"))
		tc.change(&s.instance)
		_, err := s.MemberFor(testpki.Must(s.Admit(session)), []membership.Instance{s.instance})
		wantReason(t, what, err, tc.want)
	}
}

func TestANodeNameMustLeadToALiveInstanceThatHasIt(t *testing.T) {
	s := newScene()
	s.NameTag = membership.NameTag{}
	_, err := s.MemberNamed("worker-7", nil)
	wantReason(t, "a name that EC2 does not give", err, refusal.NodeNameNotBacked)
	_, err = s.MemberNamed("ip-10-0-0-1.other.example", []membership.Instance{s.instance})
	wantReason(t, "its label in another domain", err, refusal.NodeNameNotBacked)
	s.instance.State = "terminated"
	_, err = s.MemberNamed(id, []membership.Instance{s.instance})
	wantReason(t, "the ID of one that has ended", err, refusal.InstanceNotRunning)
}

func TestATagNamesANodeOnlyIfAllOfItMatches(t *testing.T) {
	for tag, want := range map[string]bool{"worker-7": true, "db": true, "x.worker-7": false, "worker-7.x": false, "x.db": false, "worker-*": false} {
		s := newScene()
		s.NameTag.Pattern, s.instance.Tags["Name"] = parse[membership.Pattern]("worker-.|db"), tag
		if got := slices.Contains(s.nodeNames(), tag); got != want {
			t.Errorf("the tag %q names the node: %t, want %t", tag, got, want)
		}
	}
}

func TestAMalformedNameFromEC2IsNoNodeName(t *testing.T) {
	s := newScene()
	s.NodeDomains, s.instance.PrivateDNSName = nil, "ip-10-0-0-1.a b"
	expect.Equal(t, s.nodeNames(), []string{"ip-10-0-0-1", id})
}

func TestQueriesFindTheInstanceBehindAName(t *testing.T) {
	s := newScene()
	for node, want := range map[string]membership.Query{
		id + ".corp.example": membership.ByID(id), "ip-10-0-0-1": membership.ByPrivateDNSName(name), "worker-7": membership.ByTag("Name", "worker-7"),
	} {
		expect.Equal(t, s.Query("us-west-2", node, ""), want)
	}
	expect.Equal(t, s.Query("us-east-1", "ip-10-0-0-1", ""), membership.ByPrivateDNSName("ip-10-0-0-1.ec2.internal"))
}

func TestARolesPatternCoversOnlyItsNameInItsAccount(t *testing.T) {
	s := newScene()
	s.Roles = []membership.Role{parse[membership.Role]("arn:aws:iam::111122223333:role/team/KarpenterNodeRole-*")}
	for role, want := range map[string]refusal.Reason{
		"aws:sts::111122223333:assumed-role/KarpenterNodeRole-prod": "", "aws:sts::111122223333:assumed-role/karpenternoderole-": "",
		"aws:sts::111122223333:assumed-role/xKarpenterNodeRole-prod": refusal.RoleNotAllowed, "aws:sts::111122223333:assumed-role/KarpenterNodeRole": refusal.RoleNotAllowed,
		"aws:sts::999988887777:assumed-role/KarpenterNodeRole-prod": refusal.RoleNotAllowed, "aws-cn:sts::111122223333:assumed-role/KarpenterNodeRole-prod": refusal.RoleNotAllowed,
	} {
		_, err := s.Admit("arn:" + role + "/" + id)
		wantReason(t, role, err, want)
	}
}

func TestNoPatternCoversEveryRoleOfAnAccount(t *testing.T) {
	for _, pattern := range []string{"*", "**", "nodes/*"} {
		expect.Error(t, new(membership.Role).UnmarshalText([]byte("arn:aws:iam::111122223333:role/"+pattern)), "would match every role")
	}
}

func TestANameThatSeveralInstancesHaveHad(t *testing.T) {
	s := newScene()
	ended, twin := s.instance, s.instance
	ended.ID, ended.State, twin.ID = "i-0000000000000000e", "terminated", "i-0000000000000000f"
	expect.Equal(t, testpki.Must(s.MemberNamed(name, []membership.Instance{ended, s.instance})).ID, id)
	// Its successor may just not be visible yet.
	_, err := s.MemberNamed(name, []membership.Instance{ended})
	expect.Equal(t, refusal.ReasonOf(err), refusal.InstanceNotVisible)
	_, err = s.MemberNamed(name, []membership.Instance{twin, s.instance})
	expect.Error(t, err, "both", twin.ID, id)
}

func FuzzARN(f *testing.F) {
	f.Add("arn:aws:sts::111122223333:assumed-role/node/" + id)
	f.Add("arn:aws:sts::111122223333:assumed-role/evil/node/" + id)
	f.Add("arn:aws:iam::111122223333:role/a/b/node")
	rules := newScene().Rules
	f.Fuzz(func(t *testing.T, arn string) {
		if caller, err := rules.Admit(arn); err == nil && !strings.EqualFold(arn, "arn:aws:sts::111122223333:assumed-role/node/"+caller.InstanceID()) {
			t.Fatalf("admitted %q", arn)
		}
		var role membership.Role
		if role.UnmarshalText([]byte(arn)) == nil {
			expect.Equal(t, parse[membership.Role](role.String()), role)
		}
	})
}

func TestRulesThatDoNotFitTogetherAreAnError(t *testing.T) {
	pattern := parse[membership.Pattern]("a")
	expect.OK(t, (&membership.Rules{NameTag: membership.NameTag{Key: "Name", Pattern: pattern}, VPCs: []string{"vpc-1"}}).Validate())
	expect.Error(t, (&membership.Rules{NameTag: membership.NameTag{Key: "Name", Pattern: parse[membership.Pattern]("")}}).Validate(), "both key and pattern")
	expect.Error(t, (&membership.Rules{NameTag: membership.NameTag{Pattern: pattern}}).Validate(), "both key and pattern")
	expect.Error(t, (&membership.Rules{VPCs: []string{"subnet-1"}}).Validate(), "not a VPC ID")
}

func TestANameThatSeveralInstancesHaveHadIsGoneOnlyWithAllOfThem(t *testing.T) {
	for what, tc := range map[string]struct {
		found []membership.Instance
		want  machine.Presence
	}{
		"none":        {nil, machine.Unlisted},
		"terminated":  {[]membership.Instance{{State: "terminated"}}, machine.Gone},
		"stopped":     {[]membership.Instance{{State: "stopped"}}, machine.Exists},
		"a successor": {[]membership.Instance{{State: "terminated"}, {State: "running"}}, machine.Exists},
	} {
		t.Run(what, func(t *testing.T) { expect.Equal(t, membership.PresenceOf(tc.found), tc.want) })
	}
}
