// Package history reads and verifies the audit logs of all replicas. Each replica answers only for its own.
package history

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// reachTimeout keeps a replica that hangs from holding the others' answers up.
const reachTimeout = 15 * time.Second

// A Dialer connects to the replica that has this name and address. The connection must last for as long as ctx does.
type Dialer func(ctx context.Context, name, address string) (pb.AdminServiceClient, error)

// A Log is one replica's.
type Log struct {
	Replica string `json:"replica"`
	// Error says why the log was not read, or not to its end.
	Error string `json:"error,omitempty"`
	// Gaps are those that could matter to the last Read.
	Gaps []audit.Gap `json:"gaps,omitempty"`

	server  pb.AdminServiceClient
	stopped bool
}

func (l *Log) fail(err error) {
	l.Error = rpc.Explain(err).Error()
}

// Logs are every replica's. If the others could not even be listed, one Log with no name stands for them.
type Logs []*Log

// Find asks one server which logs there are, and connects to their replicas. If only is set, it leaves the other replicas out.
func Find(ctx context.Context, first pb.AdminServiceClient, dial Dialer, only string) (Logs, error) {
	listed, err := list(ctx, first)
	if err != nil {
		return nil, fmt.Errorf("asking a server for the audit logs: %w", rpc.Explain(err))
	}
	var logs Logs
	var names []string
	var connecting sync.WaitGroup
	for _, found := range listed.GetLogs() {
		log := &Log{Replica: found.GetReplica(), server: first}
		names = append(names, log.Replica)
		if only != "" && only != log.Replica {
			continue
		}
		logs = append(logs, log)
		if log.Replica != listed.GetReplica() {
			connecting.Go(func() { log.connect(ctx, dial, found.GetAddress()) })
		}
	}
	connecting.Wait()
	if listed.GetError() != "" && (only == "" || len(logs) == 0) {
		logs = append(logs, &Log{Error: "the other replicas could not be listed: " + listed.GetError()})
	}
	if len(logs) == 0 {
		return nil, fmt.Errorf("there is no replica %q, only %s", only, text.List(names, 10))
	}
	return logs, nil
}

func list(ctx context.Context, server pb.AdminServiceClient) (*pb.ListAuditLogsResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	return server.ListAuditLogs(ctx, &pb.ListAuditLogsRequest{})
}

func (l *Log) connect(ctx context.Context, dial Dialer, address string) {
	if address == "" {
		l.stopped = true
		l.Error = "it is not running, and its log is on its host, or went with its Pod; if the log is gone for good, run " + acceptCommand(l.Replica)
		return
	}
	var err error
	if l.server, err = dial(ctx, l.Replica, address); err == nil {
		_, err = list(ctx, l.server)
	}
	if err != nil {
		l.fail(err)
	}
}

// keptHeadFailed notes that the log may lack its end.
func (l *Log) keptHeadFailed(cause string) {
	l.Error = "its end could not be compared with the head in the cluster: " + cause
}

// Problem is the log's Error as a sentence.
func (l *Log) Problem() string {
	if l.Replica == "" {
		return "Some logs may be missing: " + l.Error + "."
	}
	return "The log of " + l.Replica + " was not read in full: " + l.Error
}
