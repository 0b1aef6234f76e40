//go:build e2e

package bench

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/joined"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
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
		peak := t.stormOnCluster(fleet.Launch(n)).peakMB
		closeKubelets := t.serveKubelets(nodes)
		if n == stormSize {
			t.add("Server memory, storm, 5,000 Nodes", fmt.Sprintf("%.0f MB", peak), "-", times(peak/200), "<= 200 MB", peak <= 200)
			t.nodesList()
		}
		t.size(nodes, peak)
		closeKubelets()
	}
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
