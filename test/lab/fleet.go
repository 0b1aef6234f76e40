//go:build e2e

package lab

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kubeletca/kubelet-ca/client"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A Fleet is simulated nodes that use the real client, each from its own address in 10.0.0.0/8, which is all local here.
type Fleet struct {
	*Host
	AWS *sandbox.AWS
	CA  *x509.Certificate
	// BeforeStorm, if set, is called just before a storm's clock starts.
	BeforeStorm func()

	launched atomic.Int32
	holding  sync.Mutex
	held     []*x509.Certificate
}

// NewFleet returns an empty fleet that trusts ca.
func (h *Host) NewFleet(aws *sandbox.AWS, ca *x509.Certificate) *Fleet {
	h.Run("ip", "route", "replace", "local", "10.0.0.0/8", "dev", "lo")
	return &Fleet{Host: h, AWS: aws, CA: ca}
}

// An Applicant is one node of a fleet, and how its request ended.
type Applicant struct {
	awssim.Instance
	IP          string
	Credentials awssim.Credentials
	Key         crypto.Signer

	// JoinKey, if set, has the node join. Key is then the one that the client made, and ClientChain is set too.
	JoinKey     crypto.Signer
	ClientChain []*x509.Certificate

	Chain []*x509.Certificate
	Err   error
	Done  time.Time
	// Waits are the causes of its retries.
	Waits []error
}

// Launch adds n instances to EC2, and makes their keys.
func (f *Fleet) Launch(n int) []*Applicant {
	nodes := make([]*Applicant, n)
	for i := range nodes {
		serial := f.launched.Add(1)
		ip := netip.AddrFrom4([4]byte{10, byte(1 + serial/62500), byte(serial / 250 % 250), byte(1 + serial%250)}).String()
		nodes[i] = &Applicant{Instance: Instance(f.AWS, fmt.Sprintf("i-f%016x", serial), ip), IP: ip, Key: testpki.Key()}
		nodes[i].Credentials = f.AWS.Put(nodes[i].Instance)
	}
	return nodes
}

// Enrol has one node ask for its certificate, for as long as an agent's bootstrap would and then some.
func (f *Fleet) Enrol(node *Applicant, servers ...string) {
	f.enrol(node, client.Config{Servers: servers})
}

// AskOnce is Enrol with one attempt.
func (f *Fleet) AskOnce(node *Applicant, server string) {
	f.enrol(node, client.Config{Servers: []string{server}, MaxAttempts: 1})
}

func (f *Fleet) enrol(node *Applicant, config client.Config) {
	ctx, cancel := context.WithTimeout(f.Ctx(), 5*time.Minute)
	defer cancel()
	config.ClusterName = sandbox.Cluster
	config.Roots = []*x509.Certificate{f.CA}
	config.AWS = f.AWS.Config(node.Credentials)
	config.Dial = DialFrom(node.IP)
	config.OnRetry = func(cause error, _ time.Duration) { node.Waits = append(node.Waits, cause) }
	ca := testpki.Must(client.New(config))
	defer func() {
		node.Done = time.Now()
		f.hold(node.Chain)
		f.hold(node.ClientChain)
	}()
	if node.JoinKey != nil {
		joined, err := ca.Join(ctx, client.JoinRequest{Key: node.JoinKey})
		node.Err = err
		if err == nil {
			node.Chain = joined.Serving.Chain
			node.Key = joined.Serving.Key
			node.ClientChain = joined.Client.Chain
		}
		return
	}
	cert, err := ca.Issue(ctx, client.Request{Key: node.Key})
	node.Err = err
	if err == nil {
		node.Chain = cert.Chain
	}
}

// LaunchJoiners is Launch for instances that have just started, and will join.
func (f *Fleet) LaunchJoiners(n int) []*Applicant {
	nodes := f.Launch(n)
	for _, node := range nodes {
		f.AWS.Update(node.ID, testbed.JustStarted)
		node.JoinKey = testpki.Key()
	}
	return nodes
}

// EnrolAll starts one node each interval, and returns the time to the last answer.
func (f *Fleet) EnrolAll(nodes []*Applicant, interval time.Duration, servers ...string) time.Duration {
	var running sync.WaitGroup
	started := time.Now()
	for i, node := range nodes {
		time.Sleep(time.Until(started.Add(time.Duration(i) * interval)))
		running.Go(func() { f.Enrol(node, servers...) })
	}
	running.Wait()
	return time.Since(started)
}

// Storm has all nodes connect at once, and returns the time from then to the last answer. Each signs its
// request and its proof first, since a real node does that on a processor of its own. Servers must be addresses.
func (f *Fleet) Storm(nodes []*Applicant, servers ...string) time.Duration {
	var running, preparing sync.WaitGroup
	start := make(chan struct{})
	for _, node := range nodes {
		preparing.Add(1)
		awaitStart := sync.OnceFunc(func() {
			preparing.Done()
			<-start
		})
		running.Go(func() {
			defer awaitStart() // if it failed to prepare
			f.enrol(node, client.Config{Servers: servers, LookupHost: func(_ context.Context, host string) ([]string, error) {
				awaitStart()
				return []string{host}, nil
			}})
		})
	}
	preparing.Wait()
	if f.BeforeStorm != nil {
		f.BeforeStorm()
	}
	started := time.Now()
	for range nodes {
		start <- struct{}{}
		runtime.Gosched() // or the first node's next step would wait behind every other's first
	}
	running.Wait()
	return time.Since(started)
}

// Check fails the test unless each node holds exactly its own certificate, and auditLog records it.
func (f *Fleet) Check(nodes []*Applicant, auditLog string) {
	f.T.Helper()
	var leaves []*x509.Certificate
	for _, node := range nodes {
		if node.Err != nil || node.Chain == nil {
			f.T.Fatalf("%s has no certificate: %v", node.ID, node.Err)
		}
		leaf := node.Chain[0]
		f.Must(pkiutil.Verify(node.Chain, []*x509.Certificate{f.CA}, x509.ExtKeyUsageServerAuth, time.Now()))
		if !pkiutil.SameKey(leaf.PublicKey, node.Key.Public()) || !slices.Equal(pkiutil.Names(leaf), []string{node.PrivateDNSName, node.ID, node.IP}) {
			f.T.Fatalf("%s holds a certificate for %v", node.ID, pkiutil.Names(leaf))
		}
		leaves = append(leaves, leaf)
		if node.JoinKey != nil {
			own := node.ClientChain[0]
			f.Must(pkiutil.Verify(node.ClientChain, []*x509.Certificate{f.CA}, x509.ExtKeyUsageClientAuth, time.Now()))
			leaves = append(leaves, own)
			if !pkiutil.SameKey(own.PublicKey, node.JoinKey.Public()) || own.Subject.CommonName != policy.NodePrefix+node.PrivateDNSName {
				f.T.Fatalf("%s holds the client certificate of %s", node.ID, own.Subject)
			}
		}
	}
	if !recorded(auditLog, leaves) {
		f.T.Fatal("a node holds a certificate that is in no audit log")
	}
}

// StartAlone starts a server with default settings and no Kubernetes API. Its state is on the machine's real disk.
func (f *Fleet) StartAlone(ca testpki.Pair, env ...string) *Server {
	f.T.Helper()
	certFile, keyFile := ca.Files(f.T)
	s := &Server{Name: "alone", Address: "127.0.0.1:8447", HTTP: "http://127.0.0.1:8448", StateDir: f.T.TempDir(), Socket: f.Dir + "/alone.sock"}
	s.Process = f.Start("server", Command{Env: append(f.AWS.Endpoint.Env(f.AWS.ServerCredentials()), env...), Args: []string{
		"kubelet-ca-server", "--cluster-name=" + sandbox.Cluster, "--node-role=" + NodeRole, "--ca-cert=" + certFile, "--ca-key=" + keyFile,
		"--listen=" + s.Address, "--state-dir=" + s.StateDir, "--admin-socket=" + s.Socket,
	}})
	f.AwaitServer(s)
	return s
}

// CPU returns the processor time that a running process has used, in user and kernel mode.
func (h *Host) CPU(p *Process) time.Duration {
	_, stat, _ := strings.Cut(h.Read(fmt.Sprintf("/proc/%d/stat", p.PID)), ") ")
	fields := strings.Fields(stat)
	const tick = 10 * time.Millisecond
	return time.Duration(testpki.Must(strconv.Atoi(fields[11]))+testpki.Must(strconv.Atoi(fields[12]))) * tick
}

// ControlPlaneCPU returns the processor time that kube-apiserver and etcd have used.
func (c *Cluster) ControlPlaneCPU() time.Duration { return c.CPU(c.APIServer) + c.CPU(c.etcd) }

// PeakMB returns the most memory that a running process has had resident, in millions of bytes.
func (h *Host) PeakMB(p *Process) float64 {
	_, status, _ := strings.Cut(h.Read(fmt.Sprintf("/proc/%d/status", p.PID)), "VmHWM:")
	return float64(testpki.Must(strconv.Atoi(strings.Fields(status)[0]))) * 1024 / 1e6
}
