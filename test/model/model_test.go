// Package model_test runs the real server, with two replicas and every source of machines, through random histories.
// Kubernetes and AWS are simulated.
package model_test

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

var (
	firstSeed = flag.Uint64("model.seed", 1, "the first seed of TestAnyWorker")
	seedCount = flag.Uint64("model.seeds", 12, "how many seeds it runs. TestAnyWorkerWithNoKey runs a third as many")
	runFor    = flag.Duration("model.for", 0, "go on with further seeds for this long")
)

const modelSteps = 80

// TestAnyWorker has honest machines live their lives, while a rogue worker, a Pod with its node's cloud
// credentials and the holder of a bootstrap token take random steps. Every answer is checked as it is given.
func TestAnyWorker(t *testing.T) { runSeeds(t, *seedCount, false) }

// TestAnyWorkerWithNoKey has servers that only approve, and a signer that signs whatever is approved. Every machine then uses the CSR API.
func TestAnyWorkerWithNoKey(t *testing.T) { runSeeds(t, (*seedCount+2)/3, true) }

func runSeeds(t *testing.T, count uint64, keyless bool) {
	began := time.Now()
	var running errgroup.Group
	running.SetLimit(4) // they mostly wait
	seed := *firstSeed
	for ; !t.Failed() && (seed < *firstSeed+count || time.Since(began) < *runFor); seed++ {
		own := seed
		running.Go(func() error {
			t.Run(fmt.Sprint("seed-", own), func(t *testing.T) { live(newWorld(t, own, keyless)) })
			return nil
		})
	}
	_ = running.Wait() // each reports its own failure
	t.Logf("ran %d seeds of %d steps", seed-*firstSeed, modelSteps)
}

func live(w *world) {
	for _, source := range sources {
		w.boot(source)
	}
	steps := []struct {
		weight int
		take   func()
	}{
		{4, func() { w.boot(pick(w, sources)) }},
		{3, w.goNotReady}, {4, w.comeBack}, {3, w.changeAddress}, {3, w.end}, {4, w.registerAgain}, {1, w.loseKeys},
		{2, w.deny}, {2, w.allow}, {1, w.cutOff}, {1, func() { w.restart(w.anyReplica()) }}, {1, w.serveAll},
		{5, w.rogueLiesInWait}, {4, w.rogueHarvests}, {2, w.rogueAsksForAnything}, {2, w.rogueListsWhatIsNoNodes},
		{5, w.podAsks}, {3, w.tokenTakesOver}, {2, w.tokenTakesAnotherName}, {3, w.tokenRegisters},
	}
	var weighted []func()
	for _, step := range steps {
		for range step.weight {
			weighted = append(weighted, step.take)
		}
	}
	for range modelSteps {
		pick(w, weighted)()
		w.rogueAsks()
	}
	w.cutOff()
	w.serveAll()
}

func pick[T any](w *world, from []T) T { return from[w.random.IntN(len(from))] }

func (w *world) oneIn(n int) bool { return w.random.IntN(n) == 0 }
