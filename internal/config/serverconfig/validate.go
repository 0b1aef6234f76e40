package serverconfig

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/provider/ranges"
	"github.com/kubeletca/kubelet-ca/internal/provider/static"
)

// Validate returns every problem of c, one a line. Package settings has checked each value by itself.
func (c *Config) Validate() error {
	aws := c.Membership("")
	problems := []error{
		names.CheckClusterName(c.ClusterName), aws.Validate(), c.Machines.ClusterAPI.Validate(), ranges.Validate(c.Machines.Ranges),
		static.Validate(c.Machines.Static, c.Policy.FloatingAddresses, func(name string) bool { return c.UsesAWS() && aws.Owns(name) }),
	}
	need := func(ok bool, format string, args ...any) {
		if !ok {
			problems = append(problems, fmt.Errorf(format, args...))
		}
	}
	need(c.UsesAWS() || c.Machines.BeyondAWS(), "no node role and no machines: on AWS set --node-role or nodeRoles, and elsewhere machines.ranges, static or clusterAPI")
	need((c.CASource == FromKMS) == (c.CAKMSKey != ""), "caSource: kms and caKMSKey need each other")
	for i, r := range c.Machines.Ranges {
		need(!r.Extends || c.Machines.ClusterAPI.IsSet(), "machines.ranges[%d]: extends adds to Cluster API's Machines, so it needs machines.clusterAPI", i)
	}
	need(c.StateDir != "", "stateDir is empty")
	need(c.Listen != "", "listen is empty")
	need(c.Replica == "" || machine.ValidName(c.Replica), "replica: %q is not a lower-case DNS name", c.Replica)
	for _, namespace := range append([]string{c.Namespace}, c.Bundle.Namespaces...) {
		need(machine.ValidName(namespace), "%q is not a namespace's name", namespace)
	}
	for _, host := range c.STS.ExtraHosts {
		need(host != "" && !strings.ContainsAny(host, "/*@ "), "sts.extraHosts: %q is not a plain host name", host)
	}
	if _, keyFile := c.JoinCA(); c.Join.IsOn() {
		need(names.IsServerURL(c.Join.APIServer), "join.apiServer: %q is not a URL such as https://api.prod.example:6443", c.Join.APIServer)
		need(keyFile != "", "join.roles needs the key of the API server's client CA: set join.caKey")
	}
	for i, v := range c.CSR.VirtualKubelets {
		need(v.ServiceAccount.Name != "" && len(v.NodeNames) > 0, "csr.virtualKubelets[%d] needs serviceAccount and nodeNames", i)
		need(len(v.PodCIDRs) > 0 || v.HostIP, "csr.virtualKubelets[%d] needs podCIDRs or hostIP", i)
		same := func(o policy.VirtualKubelet) bool { return o.ServiceAccount == v.ServiceAccount }
		need(!slices.ContainsFunc(c.CSR.VirtualKubelets[:i], same), "csr.virtualKubelets lists %s twice", v.ServiceAccount)
	}
	for i, addon := range c.Addons {
		need(addon.Service.Name != "" && machine.ValidName(addon.Secret), "addons[%d] needs service and secret", i)
		need(addon.Service.String() != "default/kubernetes", "addons[%d]: default/kubernetes is the API server", i)
	}
	for _, key := range c.keysThatNeedACA() {
		need(!c.Keyless(), "%s needs a CA, and with caSource: none kube-controller-manager signs", key)
	}
	return errors.Join(problems...)
}

// keysThatNeedACA returns those that are set.
func (c *Config) keysThatNeedACA() (keys []string) {
	if c.Lifetime != Default().Lifetime {
		keys = append(keys, "lifetime")
	}
	if c.Join.IsOn() {
		keys = append(keys, "join.roles")
	}
	if len(c.Addons) > 0 {
		keys = append(keys, "addons")
	}
	for i, v := range c.CSR.VirtualKubelets {
		if v.Lifetime != 0 {
			keys = append(keys, fmt.Sprintf("csr.virtualKubelets[%d].lifetime", i))
		}
	}
	return keys
}
