//go:build e2e

package bench

import (
	"fmt"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// inputs times the refusal of oversized files, and check-expiration on many CAs of one name.
func (t *table) inputs() {
	var slowest time.Duration
	for _, input := range t.OversizedInputs() {
		started := time.Now()
		t.Must(t.Exec(input.Command).Has(input.Says...))
		slowest = max(slowest, time.Since(started))
	}
	t.add("Slowest refusal of an oversized input, with 512 MB", millis(slowest), "", "", "under 1 s", slowest < time.Second)

	took := map[int]time.Duration{}
	for _, n := range []int{50, 500} {
		dir := fmt.Sprint(t.Dir, "/cas", n)
		for i := range n {
			ca := testpki.CA("kubernetes")
			testpki.Write(t.T, fmt.Sprint(dir, "/ca", i, ".crt"), ca.CertPEM())
			testpki.Write(t.T, fmt.Sprint(dir, "/leaf", i, ".crt"), ca.Leaf().CertPEM())
		}
		started := time.Now()
		t.Must(t.CLI("check-expiration", dir).Has(fmt.Sprint("leaf", n-1)))
		took[n] = time.Since(started)
	}
	ratio := took[500].Seconds() / took[50].Seconds()
	t.add("check-expiration, 500 CAs of one name", millis(took[500]), "50 CAs: "+millis(took[50]), times(ratio), "at most 12x", ratio <= 12)
}
