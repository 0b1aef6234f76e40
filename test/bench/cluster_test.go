//go:build e2e

package bench

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
	"github.com/kubeletca/kubelet-ca/test/released"
)

// onACluster sizes one replica, first for a small cluster and then for the one that the chart's defaults are for.
func (t *table) onACluster() {
	c, fleet := t.cluster()
	for _, n := range []int{stormSize / 10, stormSize} {
		t.refill(nil)
		c.InstallChart("")
		nodes := fleet.Launch(n)
		t.stormOnCluster(nodes)
		t.register(nodes)
		took, peak := t.stormOnCluster(fleet.Launch(n))
		t.Step("with the API server beside it and an RSA CA, a storm of %d took %s", n, seconds(took))
		closeKubelets := t.serveKubelets(nodes)
		if n == stormSize {
			t.add("Server memory, storm, 5,000 Nodes", fmt.Sprintf("%.0f MB", peak), "-", times(peak/200), "<= 200 MB", peak <= 200)
			t.nodesList()
		}
		t.size(nodes, peak)
		closeKubelets()
	}
}

// stormOnCluster starts a server for one storm, and returns the storm's time and the server's peak memory.
func (t *table) stormOnCluster(nodes []*lab.Applicant) (took time.Duration, peakMB float64) {
	c, fleet := t.cluster()
	imposeQuotas(c.AWS)
	server := c.StartServer(0)
	took = fleet.Storm(nodes, server.Address)
	peakMB = t.PeakMB(server.Process)
	server.Stop()
	fleet.Check(nodes, c.Audit())
	return took, peakMB
}

// register makes instances Nodes, and has a leader record them, as it would have done when they joined.
func (t *table) register(nodes []*lab.Applicant) {
	c, _ := t.cluster()
	each(t, nodes, func(node *lab.Applicant) error {
		_, err := c.Client.CoreV1().Nodes().Create(t.Ctx(), nodeObject(node), metav1.CreateOptions{})
		return err
	})
	server := c.StartServer(0)
	t.Await("a record of each", func() error {
		listing, err := joined.Store{Client: c.Client, Namespace: "kube-system"}.List(t.Ctx())
		return errors.Join(err, expect.True(len(listing.Entries) >= len(nodes), "that many records"))
	})
	server.Stop()
}

// againstTheRelease makes the storm beside a real API server, with this tree's server and the latest release's in turn.
func (t *table) againstTheRelease() {
	c, fleet := t.cluster()
	old := released.Tree(t.T) + "/dist/kubelet-ca-server_0.1.0_linux_" + runtime.GOARCH
	for _, existing := range []int{0, stormSize} {
		t.refill(nil)
		c.InstallChart("")
		t.register(fleet.Launch(existing))
		took := map[string][]time.Duration{}
		for range min(runs(), 3) {
			for _, program := range []string{old, ""} {
				c.ServerProgram = program
				spent, peak := t.stormOnCluster(fleet.Launch(stormSize))
				t.Step("%s: %s, %.0f MB", cmp.Or(program, "this tree"), seconds(spent), peak)
				took[program] = append(took[program], spent)
			}
		}
		ours, theirs := median(took[""]), median(took[old])
		ratio := ours.Seconds() / theirs.Seconds()
		t.add(fmt.Sprintf("That storm beside an API server with %d Nodes", existing), seconds(ours), seconds(theirs)+", the latest release", times(ratio), "<= 1x", ratio <= 1)
	}
}

func each(t *table, nodes []*lab.Applicant, work func(*lab.Applicant) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, node := range nodes {
		group.Go(func() error { return work(node) })
	}
	t.Must(group.Wait())
}

// nodeObject is about 10 KB, as a real one is with its list of images.
func nodeObject(node *lab.Applicant) *corev1.Node {
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.PrivateDNSName, Labels: map[string]string{}}}
	object.Spec.ProviderID = "aws:///us-west-2a/" + node.ID
	object.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: node.IP}, {Type: corev1.NodeHostName, Address: node.PrivateDNSName}}
	for i := range 50 {
		object.Labels[fmt.Sprint("example.com/label-", i%20)] = "value"
		name := fmt.Sprint("registry.example.com/team/image-", i)
		object.Status.Images = append(object.Status.Images, corev1.ContainerImage{Names: []string{name + "@sha256:" + strings.Repeat("0", 64), name + ":v1.2.3"}, SizeBytes: 1e8})
	}
	return object
}

// serveKubelets has each node serve its certificate, apart from one in a hundred that is silent.
func (t *table) serveKubelets(nodes []*lab.Applicant) (stop func()) {
	var listeners []net.Listener
	for i, node := range nodes {
		listener := testpki.Must(new(net.ListenConfig).Listen(t.Ctx(), "tcp", node.IP+":10250"))
		if listeners = append(listeners, listener); i%100 == 99 {
			continue // the kernel accepts, and nothing answers
		}
		config := &tls.Config{Certificates: []tls.Certificate{testpki.Pair{Cert: node.Chain[0], Key: node.Key}.TLS()}, MinVersion: tls.VersionTLS12}
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_ = tls.Server(conn, config).HandshakeContext(t.Ctx())
				_ = conn.Close()
			}
		}()
	}
	return func() {
		for _, listener := range listeners {
			t.Must(listener.Close())
		}
	}
}

func (t *table) nodesList() {
	started := time.Now()
	result := t.CLI("nodes", "list", "--problems")
	took := time.Since(started)
	t.Must(result.Fails("5000 nodes: 4950 ok, 50 unreachable"))
	t.add("nodes list, 5,000 kubelets, 1% silent", seconds(took), "-", times(took.Seconds()/15), "<= 15 s", took <= 15*time.Second)
}
