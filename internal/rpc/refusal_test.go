package rpc_test

import (
	"testing"

	"google.golang.org/grpc/status"

	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestEveryRefusalArrivesAsItsTableSays(t *testing.T) {
	for _, entry := range refusal.Table() {
		sent := refusal.New(entry.Reason, "no")
		err := rpc.RefusalStatus(sent, "id")
		got, _ := rpc.RefusalIn(err)
		expect.Equal(t, got, rpc.Refusal{Reason: entry.Reason, Message: sent.Message(), RequestID: "id", Retry: entry.Retry})
		expect.Equal(t, status.Code(err).String(), string(entry.Code))
	}
}
