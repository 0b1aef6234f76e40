package awssim

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
)

const describeOutput = `{"Reservations": [{"OwnerId": "444455556666", "Instances": [
  {"InstanceId": "i-0000000a", "State": {"Code": 16, "Name": "running"}, "VpcId": "vpc-1",
   "LaunchTime": "2025-01-02T05:04:05+02:00", "Placement": {"AvailabilityZone": "eu-west-1b"},
   "PrivateDnsName": "a.internal", "PublicDnsName": "a.example", "PrivateIpAddress": "10.0.0.1",
   "Tags": [{"Key": "Name", "Value": "a"}],
   "NetworkInterfaces": [
     {"Attachment": {"DeviceIndex": 2}, "Ipv6Addresses": [{"Ipv6Address": "2001:db8::1"}]},
     {"Attachment": {"DeviceIndex": 0, "AttachTime": "2025-01-02T03:04:05.000Z"},
      "Association": {"PublicIp": "203.0.113.7"},
      "PrivateIpAddresses": [{"PrivateIpAddress": "10.0.0.9"}, {"PrivateIpAddress": "10.0.0.1", "Primary": true}]}]},
  {"InstanceId": "i-0000000b", "PrivateIpAddress": "10.0.0.2", "PublicIpAddress": "203.0.113.8"},
  {"InstanceId": "i-0000000c", "State": {"Name": "terminated"}, "NetworkInterfaces": []}]}]}`

func TestParseInstances(t *testing.T) {
	got, err := ParseInstances([]byte(describeOutput))
	check(t, err)
	const owner = "444455556666"
	launched := time.Date(2025, 1, 2, 3, 4, 5, 0, time.UTC)
	want := []Instance{
		{
			ID: "i-0000000a", State: "running", Account: owner, VPC: "vpc-1", Zone: "eu-west-1b", LaunchTime: launched,
			PrivateDNSName: "a.internal", PublicDNSName: "a.example", Tags: map[string]string{"Name": "a"},
			Interfaces: []Interface{
				{IPv4: addrs("10.0.0.1", "10.0.0.9"), PublicIP: netip.MustParseAddr("203.0.113.7"), AttachTime: launched},
				{IPv6: addrs("2001:db8::1")},
			},
		},
		{ID: "i-0000000b", Account: owner, Interfaces: []Interface{{IPv4: addrs("10.0.0.2"), PublicIP: netip.MustParseAddr("203.0.113.8")}}},
		{ID: "i-0000000c", Account: owner, State: "terminated"},
	}
	equal(t, "instances", fmt.Sprint(got), fmt.Sprint(want))
}

func TestParseInstancesErrors(t *testing.T) {
	with := func(old, replacement string) string { return strings.Replace(describeOutput, old, replacement, 1) }
	for input, want := range map[string]string{
		" \n":                           "the input is empty",
		with(`"Tags":`, `Tags:`):        "line 5: not valid JSON",
		describeOutput[:100]:            "line 2: not valid JSON",
		`[]`:                            "line 1: unexpected array at the top level",
		with(`"vpc-1"`, `1`):            "line 2: unexpected number at Reservations.Instances.VpcId",
		`{"Instances": []}`:             `no "Reservations" list`,
		`{"Reservations": []}`:          "no instances",
		with("i-0000000b", ""):          "instance 2: InstanceId is missing",
		with("i-0000000b", "b"):         `instance 2: InstanceId "b" is malformed`,
		with("0000000c", "0000000a"):    `instance 3: InstanceId "i-0000000a" is repeated from instance 1`,
		with("10.0.0.9", "10.0.0.900"):  `instance i-0000000a: PrivateIpAddress "10.0.0.900" is not an IPv4 address`,
		with("2001:db8::1", "10.0.0.3"): `Ipv6Address "10.0.0.3" is not an IPv6 address`,
		with("2025-01-02T05", "noon"):   `instance i-0000000a: LaunchTime "noon`,
	} {
		if _, err := ParseInstances([]byte(input)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzParseInstances(f *testing.F) {
	f.Add([]byte(describeOutput))
	f.Add([]byte(`{"Reservations": [null, {"Instances": [null]}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		instances, err := ParseInstances(data)
		if (err == nil) != (len(instances) > 0) {
			t.Fatalf("%d instances, with error %v", len(instances), err)
		}
		c := New(Options{})
		for _, in := range instances {
			c.Put(in)
			for _, nic := range in.Interfaces {
				if slices.ContainsFunc(nic.IPv4, func(a netip.Addr) bool { return !a.Is4() }) ||
					slices.ContainsFunc(nic.IPv6, func(a netip.Addr) bool { return !a.Is6() }) {
					t.Errorf("an address is in the wrong family: %v", nic)
				}
			}
		}
		page, _, _ := c.fleet.describe(describeQuery{}, Behavior{}, time.Now())
		equal(t, "distinct instances", len(page), len(instances))
		c.renderInstances("", page, "")
	})
}
