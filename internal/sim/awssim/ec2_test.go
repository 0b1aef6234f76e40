package awssim

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
)

type describeInput = ec2.DescribeInstancesInput

func where(name string, values ...string) []types.Filter {
	return []types.Filter{{Name: &name, Values: values}}
}

// numbers lists the nodes in a response, as "1 2 3".
func numbers(out *ec2.DescribeInstancesOutput) string {
	var list []string
	for _, r := range out.Reservations {
		list = append(list, strings.TrimLeft(*r.Instances[0].InstanceId, "i-0"))
	}
	return strings.Join(list, " ")
}

func TestDescribe(t *testing.T) {
	f := start(t)
	for n := 1; n <= 5; n++ {
		f.Put(f.node(n))
	}
	name1, name3 := f.node(1).PrivateDNSName, f.node(3).PrivateDNSName
	f.Update(nodeID(2), func(in *Instance) { in.State, in.PrivateDNSName = "terminated", name1 })
	f.Update(nodeID(3), func(in *Instance) { in.VPC, in.PrivateDNSName, in.Tags = "vpc-other", "", nil })
	f.Update(nodeID(4), func(in *Instance) { in.VisibleAt = f.now().Add(time.Minute) })
	f.Remove(nodeID(5))
	full := where("instance-id", slices.Repeat([]string{nodeID(1)}, 200)...)
	running := where("instance-state-name", "running")
	client := ec2.NewFromConfig(f.config(f.admin))

	for name, tc := range map[string]struct {
		in   describeInput
		want string
	}{
		"all":             {describeInput{}, "1 2 3"},
		"IDs":             {describeInput{InstanceIds: []string{nodeID(3), nodeID(1)}}, "1 3"},
		"ID filter":       {describeInput{Filters: where("instance-id", nodeID(1), nodeID(4), nodeID(5))}, "1"},
		"shared name":     {describeInput{Filters: where("private-dns-name", name1)}, "1 2"},
		"former name":     {describeInput{Filters: where("private-dns-name", name3)}, ""},
		"name and state":  {describeInput{Filters: slices.Concat(running, where("private-dns-name", name1))}, "1"},
		"wildcard":        {describeInput{Filters: where("private-dns-name", "ip-1?-*")}, "1 2"},
		"escaped":         {describeInput{Filters: where("private-dns-name", `ip-\*`)}, ""},
		"VPC":             {describeInput{Filters: where("vpc-id", "vpc-other")}, "3"},
		"tag":             {describeInput{Filters: where("tag:Name", "node-2")}, "2"},
		"any tag value":   {describeInput{Filters: where("tag:Name", "*")}, "1 2"},
		"200 values":      {describeInput{Filters: full}, "1"},
		"201 values":      {describeInput{Filters: slices.Concat(full, running)}, "400 FilterLimitExceeded"},
		"long value":      {describeInput{Filters: where("vpc-id", strings.Repeat("x", 256))}, "400 FilterLimitExceeded"},
		"unknown filter":  {describeInput{Filters: where("flavor", "x")}, "400 InvalidParameterValue"},
		"one unknown ID":  {describeInput{InstanceIds: []string{nodeID(1), nodeID(5)}}, "400 InvalidInstanceID.NotFound"},
		"invisible ID":    {describeInput{InstanceIds: []string{nodeID(4)}}, "400 InvalidInstanceID.NotFound"},
		"malformed ID":    {describeInput{InstanceIds: []string{"node"}}, "400 InvalidInstanceID.Malformed"},
		"IDs with paging": {describeInput{InstanceIds: []string{nodeID(1)}, MaxResults: new(int32(5))}, "400 InvalidParameterCombination"},
		"tiny page":       {describeInput{MaxResults: new(int32(4))}, "400 InvalidParameterValue"},
		"bad token":       {describeInput{NextToken: new("bogus")}, "400 InvalidParameterValue"},
		"dry run":         {describeInput{DryRun: new(true)}, "412 DryRunOperation"},
	} {
		out, err := client.DescribeInstances(t.Context(), &tc.in)
		got := outcome(err)
		if err == nil {
			got = numbers(out)
		}
		equal(t, name, got, tc.want)
	}

	f.advance(time.Minute)
	_, err := client.DescribeInstances(t.Context(), &describeInput{InstanceIds: []string{nodeID(4)}})
	check(t, err)
}

func TestPaging(t *testing.T) {
	f := start(t)
	for n := 1; n <= 6; n++ {
		f.Put(f.node(n))
	}
	pages := func(in *describeInput, between func()) string {
		var got []string
		for p := ec2.NewDescribeInstancesPaginator(ec2.NewFromConfig(f.config(f.admin)), in); p.HasMorePages(); between() {
			out, err := p.NextPage(t.Context())
			check(t, err)
			got = append(got, numbers(out))
		}
		return strings.Join(got, ", ")
	}
	equal(t, "MaxResults", pages(&describeInput{MaxResults: new(int32(5))}, func() {}), "1 2 3 4 5, 6")
	f.Set(EC2, Behavior{PageSize: 2})
	equal(t, "early, and shrinking", pages(&describeInput{}, func() { f.Remove(nodeID(1)) }), "1 2, 3 4, 5 6")
}

// The SDK's types marshal to the CLI's shape, so an instance can go full circle.
func TestInstanceSurvivesTheSDK(t *testing.T) {
	f := start(t)
	want := f.multihomed()
	f.Put(want)
	out, err := ec2.NewFromConfig(f.config(f.admin)).DescribeInstances(t.Context(), nil)
	check(t, err)
	data, err := json.Marshal(out)
	check(t, err)
	got, err := ParseInstances(data)
	check(t, err)

	want.State, want.Account, want.VPC, want.Zone, want.Role = "running", "111122223333", "vpc-0123456789abcdef0", "us-west-2a", ""
	want.LaunchTime = f.now().Add(-time.Hour)
	want.Interfaces[0].AttachTime = want.LaunchTime
	equal(t, "instance", fmt.Sprint(got), fmt.Sprint([]Instance{want}))
}

func TestPut(t *testing.T) {
	f := start(t)
	in := f.node(1)
	first := f.Put(in)
	in.Tags["Name"] = "changed"
	stored, _ := f.fleet.get(in.ID)
	equal(t, "stored tag", stored.Tags["Name"], "node-1")
	equal(t, "same role", f.Put(in), first)
	in.Role = "other"
	equal(t, "another role's credentials differ", f.Put(in) != first, true)
	in.Role = ""
	equal(t, "no role", f.Put(in), Credentials{})
}

func BenchmarkDescribe200Of50000(b *testing.B) {
	f := start(b)
	params := url.Values{"Filter.1.Name": {"private-dns-name"}}
	for n := range 50_000 {
		in := f.node(n)
		f.Put(in)
		if n%250 == 0 {
			params.Set(fmt.Sprint("Filter.1.Value.", len(params)), in.PrivateDNSName)
		}
	}
	for b.Loop() {
		q, _ := parseDescribe(params)
		page, _, _ := f.fleet.describe(q, Behavior{}, f.now())
		equal(b, "matches", len(page), 200)
		f.renderInstances("", page, "")
	}
}
