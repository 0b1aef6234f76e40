package server_test

import (
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// failWhile makes the API fail a verb on a resource, once the returned switch is set. Call it before the server starts.
func (c *cluster) failWhile(verb, resource string) *atomic.Bool {
	var failing atomic.Bool
	c.api.PrependReactor(verb, resource, func(k8stesting.Action) (bool, runtime.Object, error) {
		return failing.Load(), nil, errors.New("connection refused")
	})
	return &failing
}

func TestARestartWhileTheAPIIsDownStillAsksForTheKeyProof(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	down, node := c.failWhile("*", "*"), c.Launch()
	own := c.Start().MustIssue(node).KeyPair
	c.Stop()
	c.makeReady(node)
	c.start().Stop()

	down.Store(true)
	_, err := c.Start().Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KEY_PROOF_REQUIRED")
	testpki.Must(c.Issue(node.Credentials, client.Request{Held: []client.KeyPair{own}}))
}

func (c *cluster) makeReady(node testbed.Member) {
	expect.OK(c.t, c.api.Tracker().Add(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.PrivateDNSName, CreationTimestamp: metav1.Now()},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}))
}

func TestAReplicaThatCannotSeeTheClusterAsksEveryNodeForAKeyProof(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	// The watch stays open, and tells of nothing.
	c.api.PrependWatchReactor("nodes", k8stesting.DefaultWatchReactor(watch.NewFake(), nil))
	down, node := c.failWhile("*", "*"), c.Launch()
	own := c.start().MustIssue(node).KeyPair
	c.makeReady(node)
	_, err := c.Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KEY_PROOF_REQUIRED")

	down.Store(true)
	for _, restart := range []bool{false, true} {
		if restart {
			c.Start()
		}
		_, err := c.Issue(node.Credentials, client.Request{})
		expect.Error(t, err, "KUBERNETES_UNAVAILABLE")
		testpki.Must(c.Issue(node.Credentials, client.Request{Held: []client.KeyPair{own}}))
	}
}

func TestAControlPlaneBootsFromNothingOnlyOnce(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	down := c.failWhile("*", "*")
	down.Store(true)
	host := c.Launch()
	c.withAPIServerCert(nil, host.IP().String())
	c.Start().MustIssue(host)
	expect.OK(t, expect.Contains(c.Audit(), `"keyCheck":"kubernetes-never-reached"`))

	down.Store(false)
	cache := filepath.Join(c.Config.StateDir, "cluster-cache.json")
	saved := func() { expect.Eventually(t, func() error { return os.Remove(cache) }) }
	saved()
	saved() // it was written again
	down.Store(true)
	_, err := c.Issue(host.Credentials, client.Request{})
	expect.Error(t, err, "KUBERNETES_UNAVAILABLE")
}

func TestAServerThatNeverReachedItsAPIServesOnlyTheHostThatIsFoundingIt(t *testing.T) {
	t.Parallel()
	for _, hasKubeconfig := range []bool{true, false} {
		c := newCluster(t)
		c.failWhile("*", "*").Store(true)
		host, worker := c.Launch(), c.Launch()
		refused := func(node testbed.Member) {
			t.Helper()
			_, err := c.Issue(node.Credentials, client.Request{})
			expect.Error(t, err, "KUBERNETES_UNAVAILABLE")
		}
		if hasKubeconfig {
			c.Start()
			refused(worker)
		} else {
			c.Env.Kubernetes = nil
		}
		c.withAPIServerCert(nil, host.IP().String())
		c.Start().MustIssue(host)
		refused(worker)

		yesterday := time.Now().Add(-24 * time.Hour)
		expect.OK(t, os.Chtimes(c.Config.Policy.APIServerCert, yesterday, yesterday))
		c.Start()
		refused(host)
	}
}

func TestAServerThatHasLostItsKubeconfigStillAsksForTheKeyProof(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	node := c.Launch()
	own := c.Start().MustIssue(node).KeyPair
	c.Stop()
	c.makeReady(node)
	c.start().Stop()

	c.Env.Kubernetes = nil
	_, err := c.Start().Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KEY_PROOF_REQUIRED", "--kubeconfig")
	_, err = c.Issue(c.Launch().Credentials, client.Request{})
	expect.Error(t, err, "KUBERNETES_UNAVAILABLE", "--kubeconfig")
	testpki.Must(c.Issue(node.Credentials, client.Request{Held: []client.KeyPair{own}}))
}

func TestAWaiverCountsOnlyWhileTheKeysetCanBeRead(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	node := c.Launch()
	c.makeReady(node)
	testpki.Must(c.start().rpc.AllowNodes(t.Context(), &pb.AllowNodesRequest{All: true, Duration: durationpb.New(time.Hour)}))
	testpki.Write(t, filepath.Join(c.Config.StateDir, "keyset.json"), "{")
	_, err := c.Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KEYSET_UNAVAILABLE", "still stands")
}

func TestAWaiverThatEndsWhileARequestWaitsDoesNotCount(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	node := c.Launch()
	c.makeReady(node)
	allow := func(d time.Duration) {
		testpki.Must(c.rpc.AllowNodes(t.Context(), &pb.AllowNodesRequest{All: true, Duration: durationpb.New(d)}))
	}
	c.api.PrependReactor("list", "nodes", func(action k8stesting.Action) (bool, runtime.Object, error) {
		if action.(k8stesting.ListActionImpl).ListOptions.FieldSelector == "metadata.name="+node.ID {
			allow(0)
		}
		return false, nil, nil
	})
	c.start()
	allow(time.Hour)
	_, err := c.Issue(node.Credentials, client.Request{})
	expect.Error(t, err, "KEY_PROOF_REQUIRED")
}

// Its keyset came from the API, so there is a cluster.
func TestAReplicaThatLostItsClusterCacheStillAsksForTheKeyProof(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.Config.Keyset.Store = serverconfig.Secret
	down := c.failWhile("*", "*")
	c.start().Stop()
	down.Store(true)
	expect.OK(t, os.Remove(filepath.Join(c.Config.StateDir, "cluster-cache.json")))
	_, err := c.Start().Issue(c.Launch().Credentials, client.Request{})
	expect.Error(t, err, "KUBERNETES_UNAVAILABLE", "cannot see whether")
}
