package agent_test

import (
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

var (
	firstSeed = flag.Uint64("model.seed", 1, "the first seed of TestAnyHistory")
	seedCount = flag.Uint64("model.seeds", 1, "how many seeds it runs for each kind of CA")
)

const modelSteps = 50

// TestAnyHistory has an operator take random steps, none of them forced, with the real server and real agents.
func TestAnyHistory(t *testing.T) {
	for kind, first := range map[string]func(corporate testpki.Pair) testpki.Pair{
		"kubeadm":      func(testpki.Pair) testpki.Pair { return testpki.CA("kubernetes") },
		"pathlen0":     func(testpki.Pair) testpki.Pair { return testpki.CA("kubernetes", testpki.PathLimit(0)) },
		"intermediate": func(corporate testpki.Pair) testpki.Pair { return corporate.SubCA("kubernetes") },
	} {
		for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
			t.Run(fmt.Sprint(kind, "-", seed), func(t *testing.T) {
				t.Parallel()
				corporate := testpki.CA("corporate root")
				w := newWorld(t, rand.New(rand.NewPCG(seed, uint64(len(kind)+int(kind[0])))), corporate, first(corporate))
				for range modelSteps {
					w.takeStep()
					w.check()
				}
				if w.promotions < 2 {
					t.Errorf("only %d promotions went through", w.promotions)
				}
			})
		}
	}
}

// A world is a cluster, and every bundle that someone in it may still hold.
type world struct {
	t      *testing.T
	random *rand.Rand
	bed    *testbed.Bed
	api    kubesim.API
	admin  pb.AdminServiceClient
	nodes  []*modelNode
	// verifiers never reread their bundles, and user data is never updated, until the operator attests to it.
	verifiers, userData [][]*x509.Certificate

	corporate testpki.Pair
	// imported has the CAs whose keys are in files, so that they can be staged again.
	imported   []testpki.Pair
	backups    [][]byte
	waived     bool
	promotions int
}

// A modelNode's agent either runs, or is called only at boot and when the certificate is due.
type modelNode struct {
	*host
	running bool
	kubelet string
}

func newWorld(t *testing.T, random *rand.Rand, corporate, first testpki.Pair) *world {
	w := &world{t: t, random: random, bed: testbed.New(t), corporate: corporate, imported: []testpki.Pair{first}}
	w.bed.UseCA(first)
	w.api = kubesim.New(&w.bed.Env)
	w.admin = w.bed.Start().Admin()
	w.noteBundle()
	w.addNode(storeMode, true)
	w.addNode(fileMode, true)
	w.addNode(storeMode, false)
	return w
}

func pick[T any](w *world, items []T) T { return items[w.random.IntN(len(items))] }

func (w *world) status() *pb.GetStatusResponse {
	return testpki.Must(w.admin.GetStatus(w.t.Context(), &pb.GetStatusRequest{}))
}

func (w *world) bundle() []*x509.Certificate {
	return testpki.Must(rpc.ParseChain(w.status().GetTrustBundle().GetCertificates()))
}

func (w *world) noteBundle() {
	current := w.bundle()
	for _, held := range []*[][]*x509.Certificate{&w.verifiers, &w.userData} {
		if len(*held) == 0 || !slices.EqualFunc((*held)[len(*held)-1], current, (*x509.Certificate).Equal) {
			*held = append(*held, current)
		}
	}
}

func (w *world) addNode(mode string, running bool) {
	n := &modelNode{host: newHost(w.t, w.bed, mode), running: running}
	n.env.Now = w.bed.Now
	n.write("/etc/kubernetes/pki/ca.crt", string(pkiutil.EncodeCertificates(pick(w, w.userData)...)))
	expect.OK(w.t, n.bootstrap())
	address := testpki.Must(w.api.AddKubelet(w.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.PrivateDNSName}}, n.load))
	n.kubelet, n.config.KubeletPort = address.String(), int(address.Port())
	w.nodes = append(w.nodes, n)
}

func (w *world) check() {
	w.t.Helper()
	w.noteBundle()
	// Before the agents can mend anything, and after.
	w.checkKubelets()
	for _, n := range w.nodes {
		if n.running {
			// The server's own certificate follows the keyset after a moment.
			expect.Eventually(w.t, n.checksIn)
		}
	}
	w.checkKubelets()
	for _, anchor := range [][]*x509.Certificate{w.userData[0], pick(w, w.userData), w.userData[len(w.userData)-1]} {
		config := w.bed.ClientConfig(w.bed.Launch().Credentials)
		config.Roots, config.Now = nil, w.bed.Now
		for _, ca := range anchor {
			config.Pins = append(config.Pins, pkiutil.PinOf(ca))
		}
		expect.Eventually(w.t, func() error {
			issued, err := testpki.Must(client.New(config)).Issue(w.t.Context(), client.Request{})
			if err != nil {
				return fmt.Errorf("a new node cannot enrol: %w", err)
			}
			return w.verifyEverywhere(issued.Chain)
		})
	}
	expect.Equal(w.t, len(w.status().GetAllowed()) > 0 && !w.waived, false)
}

func (w *world) checkKubelets() {
	w.t.Helper()
	for _, n := range w.nodes {
		expect.OK(w.t, w.verifyEverywhere(testpki.Must(probe.Chain(w.t.Context(), n.kubelet))))
	}
}

func (w *world) verifyEverywhere(chain []*x509.Certificate) error {
	for i, bundle := range w.verifiers {
		if err := pkiutil.Verify(chain, bundle, x509.ExtKeyUsageServerAuth, w.bed.Now()); err != nil {
			return fmt.Errorf("verifier %d of %d rejects a certificate from %s: %w", i+1, len(w.verifiers), chain[0].Issuer, err)
		}
	}
	return nil
}

// checksIn is nil if a round passes, and the server takes the agent's report in it.
func (n *modelNode) checksIn() error {
	before := len(n.log.String())
	err := n.round()
	if said := n.log.String()[before:]; strings.Contains(said, "refused the agent's report") {
		err = errors.Join(err, errors.New(said))
	}
	return err
}
