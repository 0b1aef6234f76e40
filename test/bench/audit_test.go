//go:build e2e

package bench

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

const records, auditedNodes = 1_000_000, 5000

func auditedNode(i int) string {
	return fmt.Sprintf("ip-10-0-%d-%d.us-west-2.compute.internal", i%auditedNodes/250, 1+i%250)
}

// writeLog has the real writer repeat a real record, for many nodes.
func (t *table) writeLog(path string, record audit.Record) {
	log := testpki.Must(audit.Open(t.Ctx(), audit.Options{Path: path, Replica: "alone", RotateAt: 100e6, Now: time.Now}))
	const writers = 1000 // they share each sync of the disk
	var writing sync.WaitGroup
	for w := range writers {
		writing.Go(func() {
			for i := w; i < records; i += writers {
				own := record
				own.Node = auditedNode(i)
				t.Must(log.Write(own))
			}
		})
	}
	writing.Wait()
	t.Must(log.Close())
}

func (t *table) auditLog() {
	ca, path := testpki.CA("kubernetes"), t.T.TempDir()+"/audit.jsonl"
	fleet := t.NewFleet(t.StartAWS(), ca.Cert)
	server := fleet.StartAlone(ca, "KUBELET_CA_AUDIT_FILE="+path)
	nodes := fleet.Launch(1)
	fleet.Enrol(nodes[0], server.Address)
	server.Stop()
	fleet.Check(nodes, t.Read(path))
	lines := strings.Split(strings.TrimSpace(t.Read(path)), "\n")
	t.writeLog(path, *history.Decode([]byte(lines[len(lines)-1])))
	t.Step("the log has %s", t.Shell("du -ch "+path+"* | tail -1"))

	server = fleet.StartAlone(ca, "KUBELET_CA_AUDIT_FILE="+path)
	defer server.Stop()
	for _, row := range []struct{ measure, command, want string }{
		{"`audit list --node`", "audit list --node " + auditedNode(7) + " | grep -c issued", strconv.Itoa(records / auditedNodes)},
		{"`audit list --valid -o json`, all match", "audit list --valid -o json | grep -c '\"door\":\"issue\"'", strconv.Itoa(records + 1)},
		{"`audit verify`", "audit verify | tail -1", "Intact"},
		{"`audit verify FILE...`", "audit verify " + path + "* | tail -1", "Intact"},
	} {
		peak, started := t.Dir+"/peak", time.Now()
		result := t.Exec(lab.Command{Args: []string{"bash", "-o", "pipefail", "-c", "/usr/bin/time -f %M -o " + peak + " kubelet-ca --socket " + server.Socket + " " + row.command}})
		took := time.Since(started)
		t.Must(result.Err())
		t.Must(expect.True(strings.HasPrefix(result.Stdout, row.want), row.want+", not "+result.Stdout))
		own, servers := float64(testpki.Must(strconv.Atoi(strings.TrimSpace(t.Read(peak)))))*1024/1e6, t.PeakMB(server.Process)
		t.add("A million records: "+row.measure, fmt.Sprintf("%s, %.0f MB", seconds(took), own), fmt.Sprintf("%.0f MB, the server", servers),
			times(took.Seconds()/10), "<= 10 s, 100 MB", took <= 10*time.Second && max(own, servers) <= 100)
	}
}
