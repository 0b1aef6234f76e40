//go:build e2e

// Package faults breaks what the server depends on, under load, and checks that nothing is lost. AWS is simulated.
package faults

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/lab"
)

func setting(name string, fallback uint64) uint64 {
	if value := os.Getenv(name); value != "" {
		return testpki.Must(strconv.ParseUint(value, 10, 64))
	}
	return fallback
}

// A fault begins, and returns what ends it.
type fault struct {
	name  string
	begin func() (end func())
}

func faultsOf(c *lab.Cluster, servers []*lab.Server, random *rand.Rand) []fault {
	var faults []fault
	for _, service := range []awssim.Service{awssim.STS, awssim.EC2} {
		for _, f := range []struct {
			name string
			awssim.Behavior
		}{
			{"is down", awssim.Behavior{Fault: awssim.Down}},
			{"is slow", awssim.Behavior{Latency: 3 * time.Second}},
			{"hangs", awssim.Behavior{Fault: awssim.Hang}},
			{"throttles", awssim.Behavior{Fault: awssim.Throttle, FaultShare: 0.8}},
			{"resets connections", awssim.Behavior{Fault: awssim.Reset, FaultShare: 0.7}},
			{"sends garbage", awssim.Behavior{Fault: awssim.Garbage, FaultShare: 0.7}},
		} {
			faults = append(faults, fault{fmt.Sprint(service, " ", f.name), func() func() {
				f.Seed = random.Uint64()
				c.AWS.Set(service, f.Behavior)
				return func() { c.AWS.Set(service, awssim.Quota(service)) }
			}})
		}
	}
	replace := func(stop func(*lab.Server)) func() func() {
		return func() func() {
			i := random.IntN(len(servers))
			stop(servers[i])
			return func() { servers[i] = c.StartServer(i) }
		}
	}
	return append(faults,
		fault{"a server is killed", replace(func(s *lab.Server) { s.Kill() })},
		fault{"a server is restarted", replace(func(s *lab.Server) { s.Stop() })},
		fault{"the Kubernetes API is down, and a server is killed meanwhile", func() func() {
			c.APIServer.Kill()
			restart := replace(func(s *lab.Server) { s.Kill() })()
			return func() {
				restart()
				c.StartControlPlane()
			}
		}},
	)
}

// TestFaults keeps nodes arriving at both doors while each fault comes and goes, in a seeded order.
// FAULT_SEED, FAULT_ROUNDS and FAULT_SECONDS make a longer or another run.
func TestFaults(t *testing.T) {
	lab.Isolated(t, func(h *lab.Host) {
		seed := setting("FAULT_SEED", 1)
		random := rand.New(rand.NewPCG(seed, 0))
		c := h.NewCluster()
		c.StartControlPlane()
		c.InstallChart("")
		servers, fleet := c.StartServers(2), c.NewFleet(c.AWS, c.CA.Cert)
		c.Step("seed %d", seed)

		var over atomic.Bool
		var load sync.WaitGroup
		kubelets := make([]*churningKubelet, 10)
		for i, node := range fleet.Launch(len(kubelets)) {
			kubelets[i] = &churningKubelet{Cluster: c, Applicant: node, index: i, random: rand.New(rand.NewPCG(seed, uint64(2+i)))}
			load.Go(func() { kubelets[i].run(&over) })
		}
		var honest, impostors []*lab.Applicant
		load.Go(func() { honest, impostors = arrive(fleet, rand.New(rand.NewPCG(seed, 1)), &over, &load) })

		for range setting("FAULT_ROUNDS", 1) {
			faults := faultsOf(c, servers, random)
			random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
			for _, f := range faults {
				c.Step("%s", f.name)
				end := f.begin()
				time.Sleep(time.Duration(setting("FAULT_SECONDS", 2)) * time.Second) // the fault's length, not a wait for anything
				end()
			}
		}
		over.Store(true)
		load.Wait()

		fleet.Check(honest, c.Audit())
		for _, node := range impostors {
			if node.Chain != nil || !strings.Contains(node.Err.Error(), node.Tags["refused-for"]) {
				t.Errorf("an impostor, due %s, got: %v", node.Tags["refused-for"], node.Err)
			}
		}
		waits := ""
		for _, node := range honest {
			waits += fmt.Sprintln(node.Waits)
		}
		// Otherwise the faults missed the load.
		c.Must(lab.Result{Stdout: waits}.Has("STS_UNAVAILABLE", "EC2_UNAVAILABLE", "INSTANCE_NOT_VISIBLE"))
		c.Step("%d nodes enrolled, %d impostors were refused, and %d CSRs were issued", len(honest), len(impostors), checkCSRs(c, kubelets))
	})
}

// arrive launches twenty nodes a second until over. A tenth appear late in EC2, and a tenth are impostors.
func arrive(fleet *lab.Fleet, random *rand.Rand, over *atomic.Bool, load *sync.WaitGroup) (honest, impostors []*lab.Applicant) {
	for tick := time.Tick(50 * time.Millisecond); !over.Load(); <-tick {
		node, reason := fleet.Launch(1)[0], ""
		switch draw := random.IntN(40); draw {
		case 0:
			node.Tags, reason = map[string]string{}, "INSTANCE_NOT_IN_CLUSTER"
		case 1:
			node.State, reason = "terminated", "INSTANCE_NOT_RUNNING"
		case 2:
			node.Credentials, reason = fleet.AWS.NewCredentials(awssim.Principal{Account: "999988887777", Role: sandbox.Role, Session: node.ID}), "ROLE_NOT_ALLOWED"
		case 3:
			node.IP, reason = fleet.Launch(1)[0].IP, "SOURCE_ADDRESS_MISMATCH"
		case 4, 5, 6, 7:
			node.VisibleAt = time.Now().Add(time.Duration(draw) * time.Second)
		}
		if reason == "" {
			honest = append(honest, node)
		} else {
			node.Tags["refused-for"], impostors = reason, append(impostors, node)
		}
		fleet.AWS.Put(node.Instance)
		load.Go(func() { fleet.Enrol(node, lab.ServerAddress(0), lab.ServerAddress(1)) })
	}
	return honest, impostors
}
