package identity

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

func TestOnlyANodesCertificateFromTheRightCAIsAHeldKey(t *testing.T) {
	serving, clients := testpki.CA("serving"), testpki.CA("clients")
	anchors := Anchors{CAs: []*keyset.CA{{Chain: keyset.Certificates{serving.Cert}}}, ClientCAs: []*x509.Certificate{clients.Cert}}
	node, expired := testpki.AsClient("system:node:a", policy.NodeGroup), testpki.Valid(-2*time.Hour, -time.Hour)
	usage := func(usages ...x509.ExtKeyUsage) testpki.Edit {
		return func(c *x509.Certificate) { c.ExtKeyUsage = usages }
	}
	serves := usage(x509.ExtKeyUsageServerAuth)
	for what, tc := range map[string]struct {
		pair testpki.Pair
		want string
	}{
		"a client certificate":                     {clients.Leaf(node), "client"},
		"a serving certificate":                    {serving.Leaf(node, serves), "serving"},
		"an expired serving certificate":           {serving.Leaf(node, serves, expired), "serving"},
		"an expired client certificate":            {clients.Leaf(node, expired), "none"},
		"a client certificate from the bundle":     {serving.Leaf(node), "none"},
		"a serving certificate from the client CA": {clients.Leaf(node, serves), "none"},
		"both usages, from the bundle":             {serving.Leaf(node, usage(x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth)), "none"},
		"code signing, from the client CA":         {clients.Leaf(node, usage(x509.ExtKeyUsageCodeSigning)), "none"},
		"a user who is named like the node":        {clients.Leaf(testpki.AsClient("a", policy.NodeGroup)), "none"},
		"a node's name outside the nodes' group":   {clients.Leaf(testpki.AsClient("system:node:a", "staff")), "none"},
	} {
		key, genuine := anchors.HeldKey([]*x509.Certificate{tc.pair.Cert}, time.Now())
		got := "none"
		if genuine {
			got = map[bool]string{true: "client", false: "serving"}[key.Client]
		}
		if got != tc.want || (genuine && key.Node != "a") {
			t.Errorf("%s counts as the key %q of the node %q, want %q", what, got, key.Node, tc.want)
		}
	}
}
