package audit_test

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/test/released"
)

func TestReleasedJSON(t *testing.T) {
	released.Keep(t, "audit-json", released.JSON[audit.Record]("record"), released.Values[audit.Event](t, "record .event"),
		released.Values[audit.Door](t, "record .door"), released.Values[policy.KeyCheck](t, "record .keyCheck"))
}

func TestAStoredLogIsReadWhole(t *testing.T) {
	for _, r := range released.All(t) {
		for line := range bytes.Lines(testpki.Must(os.ReadFile(r.Path("stored/server/audit.jsonl")))) {
			var record audit.Record
			expect.OK(t, json.Unmarshal(line, &record))
			// A log's first record follows a hash of zeros, which is the field's zero value.
			want := strings.Replace(string(line), `"prev":"`+strings.Repeat("0", 64)+`",`, "", 1)
			expect.Equal(t, string(testpki.Must(json.Marshal(record)))+"\n", want)
		}
	}
}

func TestAStoredLogIsUnchainedUntilARecordFollowsIt(t *testing.T) {
	for _, r := range released.All(t) {
		b := newBook(t)
		stored := string(testpki.Must(os.ReadFile(r.Path("stored/server/audit.jsonl"))))
		testpki.Write(t, b.path, stored)
		found := b.verifyFiles()
		expect.Equal(t, len(found.Problems), 0)
		if len(found.Chains) == 0 {
			expect.Equal(t, int(found.Unchained), strings.Count(stored, "\n"))
		}
		expect.Equal(t, len(b.open().list(audit.Query{})), strings.Count(stored, "\n"))
		found = b.write(1).verify()
		expect.Equal(t, []int{len(found.Problems), int(found.Unchained)}, []int{0, 0})

		testpki.Write(t, b.path, strings.Replace(strings.Join(b.lines(), ""), `"issued"`, `"refused"`, 1))
		expect.OK(t, expect.Contains(summary(b.verify()), "edited"))
	}
}
