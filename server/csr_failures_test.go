package server_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestAWriteThatKeepsFailingCostsOneSignature(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.Config.Addons = []serverconfig.Addon{{Service: policy.ObjectName{Namespace: "kube-system", Name: "a"}, Secret: "a"}}
	for verb, resource := range map[string]string{"update": "certificatesigningrequests", "create": "secrets"} {
		failures := 0
		c.api.PrependReactor(verb, resource, func(k8stesting.Action) (bool, runtime.Object, error) {
			failures++
			return failures <= 3, nil, errors.New("a webhook says no")
		})
	}
	expect.OK(t, c.api.Tracker().Add(kubeletCSR("a", c.Launch())))
	c.Start()
	expect.Eventually(t, func() error {
		_, err := c.api.CoreV1().Secrets("kube-system").Get(t.Context(), "a", metav1.GetOptions{})
		return errors.Join(err, expect.True(!kube.Open(c.storedCSR("a")), "an answer"))
	})
	for _, door := range []string{"csr", "addon"} {
		expect.Equal(t, strings.Count(c.Audit(), `"event":"issued","door":"`+door+`"`), 1)
	}
}

func TestInADisruptedZoneTheOtherZonesAreServedBothWays(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.AWS.Set(awssim.EC2, awssim.Behavior{DisruptedZone: "us-west-2b"})
	node, liar, stranded := c.Launch(), c.Launch(), c.Launch(func(in *awssim.Instance) { in.Zone = "us-west-2b" })
	for _, member := range []testbed.Member{node, liar} {
		expect.OK(t, c.api.Tracker().Add(&corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: member.PrivateDNSName}, Spec: corev1.NodeSpec{ProviderID: "aws:///us-west-2a/" + node.ID},
		}))
	}
	expect.OK(t, errors.Join(c.api.Tracker().Add(kubeletCSR("honest", node)),
		c.api.Tracker().Add(approvedCSR("lying", policy.NodePrefix+liar.PrivateDNSName, testpki.Key(), liar.PrivateDNSName, node.IP().String()))))
	startWithHTTP(t, c.Bed).await("/readyz", "200 OK\nok")
	c.MustIssue(node)
	_, err := c.Issue(stranded.Credentials, client.Request{})
	expect.Error(t, err, "EC2_UNAVAILABLE")
	expect.Eventually(t, func() error {
		return errors.Join(expect.True(len(c.writesTo("honest")) == 2, "an answer"), expect.Contains(c.Audit(), `"object":"lying","reason":"EC2_UNAVAILABLE"`))
	})
	expect.Equal(t, c.writesTo("lying"), nil)
}

func TestARequestIsAnsweredThoughTheWriteOfItsRecordFailsOnce(t *testing.T) {
	t.Parallel()
	leases := coordinationv1.Resource("leases")
	for what, tc := range map[string]struct {
		verb     string
		err      error
		reported bool
	}{
		"a sweep has deleted it": {"update", apierrors.NewNotFound(leases, "record"), false},
		"a sweep has made it":    {"create", apierrors.NewAlreadyExists(leases, "record"), false},
		"its namespace is gone":  {"create", apierrors.NewNotFound(corev1.Resource("namespaces"), "kube-system"), true},
	} {
		t.Run(what, func(t *testing.T) {
			c := newMetal(t, rackRange)
			var failed atomic.Bool
			c.api.PrependReactor(tc.verb, "leases", func(action k8stesting.Action) (bool, runtime.Object, error) {
				lease := action.(k8stesting.CreateAction).GetObject().(*coordinationv1.Lease)
				return strings.HasPrefix(lease.Name, "kubelet-ca-node-") && failed.CompareAndSwap(false, true), nil, tc.err
			})
			c.list("rack1", "192.0.2.1", "192.0.2.2")
			c.lead().awaitIssued(c.file("rack1", "192.0.2.1"))
			c.awaitIssued(c.file("rack1", "192.0.2.2"))
			expect.Equal(t, failed.Load(), true)
			expect.Equal(t, strings.Contains(c.Audit(), "its record of a node"), tc.reported)
		})
	}
}
