//go:build e2e

// Package bench measures the real server against its targets. docs/performance.md has the figures and the outline of the method.
//
// Each node uses the client package, with a key that was made beforehand. Afterwards each certificate is verified and
// looked up in the audit log. The server has no limit on its memory, and reaches the simulator over TLS.
//
// To compare CPU, each side gets 1,500 requests at 200 a second, three times in turn. The rate with one EC2 call a node is
// that of the same server on 250 nodes, with limits.ec2Batch at 1 and the whole EC2 quota.
//
// The bare client and the server each make 64 writes at once. The bare client signs nothing, so it leaves the cores to
// kube-apiserver and etcd. A signer on the same two cores that did nothing but RSA signatures would reach 0.78 of its rate.
//
// In the part on ranges, no kubelet or DNS server answers. The 50,000 closed requests look as if kubelet-ca had signed them.
// Those of another signer take more memory, until their certificates are in the audit log.
package bench

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

// A table collects the rows. A missed target is reported, and fails nothing; a wrong or missing certificate fails the run.
type table struct {
	*lab.Host
	rows []string
	// api is started by the first part that needs it.
	api   *lab.Cluster
	fleet *lab.Fleet
}

// cluster returns a real API server, and the fleet whose instances its AWS has.
func (t *table) cluster() (*lab.Cluster, *lab.Fleet) {
	if t.api == nil {
		t.api = t.NewCluster()
		t.overTLS(t.api.AWS)
		t.api.StartControlPlane()
		t.fleet = t.NewFleet(t.api.AWS, t.api.CA.Cert)
	}
	return t.api, t.fleet
}

func (t *table) add(measure, ours, beside, ratio, target string, met bool) {
	verdict := map[bool]string{true: "met", false: "missed"}[met]
	t.rows = append(t.rows, strings.Join([]string{measure, ours, beside, ratio, target, verdict}, "\t"))
	t.Step("%s", t.rows[len(t.rows)-1])
}

func times(ratio float64) string { return fmt.Sprintf("%.2fx", ratio) }

func seconds(d time.Duration) string { return fmt.Sprintf("%.1f s", d.Seconds()) }

func millis(d time.Duration) string { return fmt.Sprintf("%.2f ms", d.Seconds()*1000) }

const stsLatency, ec2Latency = 20 * time.Millisecond, 100 * time.Millisecond

// imposeQuotas gives the simulator AWS's quotas, with full buckets, and its latency.
func imposeQuotas(aws *sandbox.AWS) { imposeShare(aws, 1) }

// imposeShare is imposeQuotas with one of so many parts of each quota.
func imposeShare(aws *sandbox.AWS, parts int) {
	for service, latency := range map[awssim.Service]time.Duration{awssim.STS: stsLatency, awssim.EC2: ec2Latency} {
		behavior := awssim.Quota(service)
		behavior.Latency, behavior.Rate, behavior.Burst = latency, behavior.Rate/float64(parts), behavior.Burst/parts
		aws.Set(service, behavior)
	}
}

// overTLS has servers reach the simulator as they do AWS, which has RSA certificates.
func (t *table) overTLS(aws *sandbox.AWS) *sandbox.AWS {
	ca := rsaCA()
	caFile, _ := ca.Files(t.T)
	leaf := ca.Sign(rsaCA().Key, func(c *x509.Certificate) { c.IPAddresses = []net.IP{{127, 0, 0, 1}} })
	aws.Endpoint = testpki.Must(aws.StartTLS(leaf.TLS(), caFile))
	t.T.Cleanup(aws.Endpoint.Close)
	return aws
}

// median sorts values.
func median[T cmp.Ordered](values []T) T {
	slices.Sort(values)
	return values[len(values)/2]
}

// runs is how many times each storm is made. BENCH_RUNS makes it fewer, for tuning.
func runs() int { return testpki.Must(strconv.Atoi(cmp.Or(os.Getenv("BENCH_RUNS"), "5"))) }

// TestBench is `make bench`. BENCH_ONLY names the parts to run, if not all.
func TestBench(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		// Real nodes have processors of their own. These take the server's, so they spend memory to take less.
		debug.SetGCPercent(400)
		// The programs that are measured run as they do in service.
		h.Must(errors.Join(os.Unsetenv("GOGC"), os.Unsetenv("GOMEMLIMIT")))
		results := &table{Host: h}
		for _, part := range []struct {
			name string
			run  func()
		}{
			{"storm", results.storms}, {"third", results.smallStorm}, {"lone", results.loneNode}, {"cpu", results.cpuAgainstCfssl}, {"check-in", results.checkIns},
			{"growth", results.growth}, {"audit", results.auditLog}, {"inputs", results.inputs},
			{"joins", results.joins}, {"replicas", results.replicas}, {"csrs", results.csrs}, {"keyless", results.keyless}, {"cluster", results.onACluster},
			{"headline", results.headline}, {"no-aws", results.stormWithoutAWS},
			{"backlog", results.backlog}, {"large", results.largeCluster}, {"ranges", results.ranges},
		} {
			if only := os.Getenv("BENCH_ONLY"); only == "" || slices.Contains(strings.Split(only, ","), part.name) {
				part.run()
				runtime.GC()
			}
		}
		_, model, _ := strings.Cut(h.Shell("grep -m1 'model name' /proc/cpuinfo || true"), ": ")
		fmt.Printf("\nAWS is simulated. %d cores, %s, %s; server, nodes and simulator share them.\n\n", runtime.NumCPU(), strings.TrimSpace(model), runtime.Version())
		out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		_, err := fmt.Fprintln(out, "MEASURE\tKUBELET-CA\tBESIDE\tRATIO\tTARGET\tRESULT\n"+strings.Join(results.rows, "\n"))
		h.Must(err)
		h.Must(out.Flush())
	})
}
