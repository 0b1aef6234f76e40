package server_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// A leftover is a stopped server's state, with a denial in it, and the keyset as it was stored.
type leftover struct {
	*cluster
	keyset string
}

func leaveState(t *testing.T, store serverconfig.Store) leftover {
	c := newCluster(t)
	// A directory's keyset and a cache are the same document, and the stand-in API cannot update a Secret.
	testpki.Must(c.start().rpc.DenyNodes(t.Context(), &pb.DenyNodesRequest{Nodes: []string{"denied"}}))
	c.Stop()
	if c.Config.Keyset.Store = store; store == serverconfig.Secret {
		expect.OK(t, os.Remove(c.Config.StateDir+"/keyset.json"))
	}
	return leftover{c, string(testpki.Must(os.ReadFile(c.Config.StateDir + "/keyset-cache.json")))}
}

// joinCluster puts the host in a cluster that was created at that offset from now, and has that CA.
func (l leftover) joinCluster(created time.Duration, ca testpki.Pair) {
	l.api = newCluster(l.t).api
	l.Env.Kubernetes, l.CA = l.api, ca
	expect.OK(l.t, l.api.Tracker().Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "kube-system", CreationTimestamp: metav1.NewTime(time.Now().Add(created))}}))
	testpki.Write(l.t, l.Config.CACert, ca.CertPEM())
	testpki.Write(l.t, l.Config.CAKey, ca.KeyPEM())
}

func (l leftover) putSecret(keyset string) {
	expect.OK(l.t, l.api.Tracker().Add(&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kubelet-ca-keyset"}, Data: map[string][]byte{"keyset.json": []byte(keyset)},
	}))
}

func (l leftover) setAside() []string {
	return testpki.Must(filepath.Glob(l.Config.StateDir + "/old-cluster-*"))
}

func (l leftover) denials() int {
	return len(testpki.Must(l.Admin().GetStatus(l.t.Context(), &pb.GetStatusRequest{})).GetDenied())
}

func TestAnotherClustersStateIsSetAside(t *testing.T) {
	for name, tc := range map[string]struct {
		was, is serverconfig.Store
		// joining makes the new cluster the older one, with a keyset at a lower revision than the host's.
		joining bool
	}{
		"the chart again":              {was: serverconfig.Secret, is: serverconfig.Secret},
		"the unit again":               {was: serverconfig.Directory, is: serverconfig.Directory},
		"the chart after the unit":     {was: serverconfig.Directory, is: serverconfig.Secret},
		"a further control-plane host": {was: serverconfig.Secret, is: serverconfig.Secret, joining: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := leaveState(t, tc.was)
			oldAudit := l.Audit()
			l.Config.Keyset.Store = tc.is
			l.joinCluster(map[bool]time.Duration{false: time.Second, true: -time.Hour}[tc.joining], testpki.CA("kubernetes"))
			if tc.joining {
				other := newCluster(t)
				other.Config.CACert, other.Config.CAKey = l.Config.CACert, l.Config.CAKey
				l.putSecret(string(testpki.Must(other.Start().Admin().BackupKeyset(t.Context(), &pb.BackupKeysetRequest{})).GetKeyset()))
			}
			l.start() // this gets a certificate from the new CA
			expect.Equal(t, l.denials(), 0)

			// A restart finds nothing more to move.
			l.start()
			aside := l.setAside()
			expect.Equal(t, len(aside), 1)
			expect.Equal(t, string(testpki.Must(os.ReadFile(aside[0]+"/keyset-cache.json"))), l.keyset)
			expect.Equal(t, string(testpki.Must(os.ReadFile(aside[0]+"/audit.jsonl"))), oldAudit)
			testpki.Must(os.Stat(aside[0] + "/cluster-cache.json"))
			expect.Equal(t, testpki.Must(os.Stat(aside[0])).Mode().Perm(), 0o700)
			expect.OK(t, expect.Contains(l.Log.String(), "another cluster's", aside[0]))
		})
	}
}

// failAfter lets that many calls through.
func failAfter(calls int32) k8stesting.ReactionFunc {
	var seen atomic.Int32
	return func(k8stesting.Action) (bool, runtime.Object, error) {
		return seen.Add(1) > calls, nil, errors.New("down")
	}
}

// Starting afresh in any of these would forget denials, and trust a retired CA again.
func TestStateThatMayBeThisClustersIsKept(t *testing.T) {
	for name, change := range map[string]func(leftover){
		"the cluster is older than the keyset": func(l leftover) { l.joinCluster(-time.Hour, testpki.CA("replaced")) },
		"the CA is younger than the cluster": func(l leftover) {
			l.joinCluster(time.Second, testpki.CA("replaced", testpki.Valid(time.Minute, time.Hour)))
		},
		"it was rebuilt with the same CA": func(l leftover) { l.joinCluster(time.Second, l.CA) },
		"it was rebuilt with the same key": func(l leftover) {
			l.joinCluster(time.Second, testpki.Pair{}.Sign(l.CA.Key, testpki.AsCA("renewed")))
		},
		"the Secret was carried over": func(l leftover) {
			l.joinCluster(time.Second, testpki.CA("kubernetes"))
			l.putSecret(l.keyset)
		},
		"the Secret is damaged": func(l leftover) {
			l.joinCluster(time.Second, testpki.CA("kubernetes"))
			l.putSecret("{")
		},
		"the CA's file is gone": func(l leftover) {
			l.joinCluster(time.Second, testpki.CA("kubernetes"))
			expect.OK(l.t, os.Remove(l.Config.CACert))
		},
		"the Secret cannot be read": func(l leftover) {
			l.joinCluster(time.Second, testpki.CA("kubernetes"))
			l.api.PrependReactor("get", "secrets", failAfter(0))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := leaveState(t, serverconfig.Secret)
			change(l)
			l.Start()
			if aside, denials := l.setAside(), l.denials(); len(aside) > 0 || denials != 1 {
				t.Errorf("the server has %d denials, and moved its state to %v", denials, aside)
			}
		})
	}
}

func TestAServerThatLearnsLateOfAnotherClusterStops(t *testing.T) {
	t.Parallel()
	l := leaveState(t, serverconfig.Secret)
	l.joinCluster(time.Second, testpki.CA("kubernetes"))
	var up atomic.Bool
	l.api.PrependReactor("get", "namespaces", func(k8stesting.Action) (bool, runtime.Object, error) { return !up.Load(), nil, errors.New("down") })
	l.Start()
	expect.Equal(t, l.denials(), 1)

	drained := strings.Count(l.Log.String(), "msg=draining")
	up.Store(true)
	expect.Eventually(t, func() error {
		return expect.True(strings.Count(l.Log.String(), "msg=draining") > drained, "the server to stop by itself")
	})
	expect.Error(t, l.Server.Stop(), "another cluster's", "start the server again")
	l.Server = nil
	l.start()
	expect.Equal(t, len(l.setAside()), 1)
}

// The keyset no longer has the cluster CA, and starting afresh would make that CA the active one again.
func TestAClusterRebuiltWithACAThatWasForgottenKeepsItsState(t *testing.T) {
	c := newCluster(t).start().rotated()
	c.retire(&pb.RetireCARequest{})
	c.forget(&pb.ForgetCAsRequest{All: true, Options: forced()})
	expect.OK(t, c.api.Tracker().Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "kube-system", CreationTimestamp: metav1.NewTime(time.Now().Add(time.Minute))}}))
	c.rpc = c.Start().Admin()
	expect.Equal(t, c.bundle()[0].Equal(c.CA.Cert), false)

	c.UseCA(testpki.CA("kubernetes"))
	c.rpc = c.Start().Admin()
	expect.Equal(t, c.bundle()[0].Equal(c.CA.Cert), true)
}
