package cluster

import (
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const cacheWithNode = `{"formatVersion":1,"readyNodes":[{"name":"old","created":"2026-01-02T03:04:05Z","readySince":"2026-01-02T03:04:05Z"}]}`

func wantKnown(t *testing.T, v *View, name string, want int) {
	t.Helper()
	if nodes := v.LastKnown(&machine.Machine{AssignedNames: []string{name}}); len(nodes) != want {
		t.Errorf("the view has %d Nodes named %s; want %d", len(nodes), name, want)
	}
}

func TestWhatWasKnownOutlastsARestart(t *testing.T) {
	file, clientCA := cacheFile(t), testpki.CA("clients")
	first := newView(fakeAPI(clientCA.CertPEM(), readyNode("a")), file)
	first.API.leaf.Store(&x509.Certificate{DNSNames: []string{"api.example"}, IPAddresses: []net.IP{{10, 0, 0, 100}}})
	follow(t, first)()
	if mode := testpki.Must(os.Stat(file)).Mode(); mode != 0o600 {
		t.Errorf("the cache has the mode %s, and must be the server's alone", mode)
	}

	// The second restart shows that a run with no API leaves the file alone.
	for range 2 {
		v := newView(failing(fakeAPI(nil), "*", errors.New("connection refused")), file)
		expect.Error(t, v.makeContact(t.Context()), "connection refused")
		nodes := v.LastKnown(&machine.Machine{AssignedNames: []string{"a", "b"}})
		expect.Equal(t, nodes, []policy.NodeTrace{{Name: "a", Created: registered(), LastUsed: registered(), Since: registered(), Ready: true}})
		expect.OK(t, expect.True(!v.BeforeTheCluster(), "the cluster to count as known"))
		expect.OK(t, expect.True(len(v.ClientCAs()) == 1 && v.ClientCAs()[0].Equal(clientCA.Cert), "the client CA"))
		facts := v.Facts(policy.Orders{}, time.Now())
		expect.Equal(t, fmt.Sprint(facts.APIServer.Strings(), facts.ServiceCIDRs), "[api.example 10.0.0.100] [10.96.0.1/32]")
		v.dirty.Store(true)
		expect.OK(t, v.save())
	}
}

func TestSavedNodesCountUntilTheRealOnesAreListed(t *testing.T) {
	file := testpki.Write(t, cacheFile(t), cacheWithNode)
	v := newView(fakeAPI(nil, readyNode("new")), file)
	expect.OK(t, errors.Join(v.readFacts(t.Context()), v.save()))
	wantKnown(t, v, "old", 1)
	wantKnown(t, newView(fakeAPI(nil), file), "old", 1)

	follow(t, v)()
	for _, v := range []*View{v, newView(fakeAPI(nil), file)} {
		wantKnown(t, v, "old", 0)
		wantKnown(t, v, "new", 1)
	}
}

func TestADamagedOrNewerCacheIsIgnored(t *testing.T) {
	for what, content := range map[string]string{
		"cut short":         cacheWithNode[:40],
		"of a newer format": `{"formatVersion":2,"clientCAs":["` + base64.StdEncoding.EncodeToString(testpki.CA("ca").Cert.Raw) + `"]}`,
		"with a bad field":  `{"formatVersion":1,"readyNodes":7}`,
		"with a damaged CA": `{"formatVersion":1,"clientCAs":["AAAA"]}`,
	} {
		v := newView(failing(fakeAPI(nil), "*", errors.New("connection refused")), testpki.Write(t, cacheFile(t), content))
		_ = v.makeContact(t.Context())
		if v.remembered != nil || len(v.ClientCAs()) > 0 {
			t.Errorf("a cache that is %s was believed", what)
		}
		if v.BeforeTheCluster() {
			t.Errorf("a cache that is %s switched the key proof off", what)
		}
	}
}

func TestASaveThatFailedIsTriedAgain(t *testing.T) {
	file := filepath.Join(t.TempDir(), "absent", "cluster-cache.json")
	v := newView(fakeAPI(nil, readyNode("a")), file)
	listNodes(t, v)
	expect.OK(t, v.readFacts(t.Context()))
	expect.Error(t, v.save(), "absent")
	expect.OK(t, errors.Join(os.Mkdir(filepath.Dir(file), 0o700), v.save()))
	wantKnown(t, newView(fakeAPI(nil), file), "a", 1)
}

func TestANodeThatJoinsLaterIsSaved(t *testing.T) {
	file := cacheFile(t)
	v := newView(fakeAPI(nil, readyNode("a")), file)
	expect.OK(t, v.readFacts(t.Context()))
	// As if the facts had been saved already.
	v.dirty.Store(false)
	listNodes(t, v)
	expect.OK(t, v.save())
	wantKnown(t, newView(fakeAPI(nil), file), "a", 1)
}
