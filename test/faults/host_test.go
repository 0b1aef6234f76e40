//go:build e2e

package faults

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

// TestAwkwardHosts has the faults that need a real kernel: read-only mounts, routes, a call that never returns, and a cap on memory.
func TestAwkwardHosts(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		ca := testpki.CA("kubernetes")
		caFile, keyFile := ca.Files(t)
		fleet := h.NewFleet(h.StartAWS(), ca.Cert)
		const address = "192.0.2.11"
		h.AddAddress(address)
		server := fleet.StartAlone(ca)
		server.Stop()
		serve := func(stateDir string) lab.Command {
			return lab.Command{Env: fleet.AWS.Endpoint.Env(fleet.AWS.ServerCredentials()), Args: []string{
				"kubelet-ca-server", "--cluster-name=" + sandbox.Cluster, "--node-role=" + lab.NodeRole, "--ca-cert=" + caFile, "--ca-key=" + keyFile, "--state-dir=" + stateDir,
			}}
		}
		server.Process = h.Start("server", serve(server.StateDir))
		h.AwaitServer(server)
		node := lab.Instance(fleet.AWS, lab.InstanceID, "192.0.2.21", "192.0.2.22")
		fleet.AWS.Put(node)
		bootstrap := func(dir string) lab.Result {
			return h.Exec(lab.Command{Env: fleet.AWS.Endpoint.InstanceEnv(node.ID), Args: []string{
				"kubelet-ca-agent", "bootstrap", "--server=" + address + ":8447", "--cluster-name=" + sandbox.Cluster, "--ca-file=" + caFile, "--node-name=" + node.ID, "--cert-dir=" + dir,
			}})
		}

		h.Step("a read-only folder is named as the cause, and costs no certificate")
		h.Shell("mkdir /var/lib/fixed && mount -t tmpfs -o ro tmpfs /var/lib/fixed")
		h.Must(h.Exec(serve("/var/lib/fixed")).Fails("the state directory cannot be written", "read-only file system"))
		h.Must(bootstrap("/var/lib/fixed/pki").Fails("not asking", "ReadWritePaths=/var/lib/fixed\n"))
		expect.Equal(t, strings.Contains(h.Read(server.StateDir+"/audit.jsonl"), node.ID), false)

		h.Step("the host's default source is a secondary address")
		h.AddAddress("192.0.2.21", "192.0.2.22")
		h.Run("ip", "route", "replace", "local", address, "dev", "lo", "src", "192.0.2.22", "table", "local")
		h.Must(bootstrap("/var/lib/pki").Succeeds("installed"))

		h.Step("SIGTERM ends a server whose disk has stopped answering")
		for _, name := range []string{"audit.jsonl", "keyset.json", "keyset-cache.json", "bundle/ca.crt"} {
			leased := testpki.Must(os.Open(h.Write(server.StateDir+"/next", "")))
			testpki.Must(unix.FcntlInt(leased.Fd(), unix.F_SETLEASE, unix.F_WRLCK))
			h.Must(os.Rename(leased.Name(), server.StateDir+"/"+name))
			defer func() { h.Must(leased.Close()) }()
		}
		h.Await("readiness to fail", func() error {
			_, err := h.Fetch(server.HTTP + "/readyz")
			return expect.Contains(fmt.Sprint(err), "503", "no answer")
		})
		server.Stop()
		// The kernel would have broken the lease by now, had the server waited for that.
		h.Must(lab.Result{Stdout: h.Read("/proc/locks")}.Has("BREAKING"))

		checkOversized(h)
	})
}

// checkOversized runs each command with 512 MB to allocate. make bench times them.
func checkOversized(h *lab.Host) {
	h.Step("oversized inputs are refused under a cap on memory")
	for _, input := range h.OversizedInputs() {
		result := h.Exec(input.Command)
		if err := result.Has(input.Says...); err != nil || result.Code == 0 || len(result.Output()) > 4000 {
			h.T.Errorf("%s: exit code %d, %d bytes of output: %.600v", input.Name, result.Code, len(result.Output()), err)
		}
	}
}
