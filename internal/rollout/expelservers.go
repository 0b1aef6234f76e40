package rollout

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/history"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const (
	// maxCertificates bounds the list, since a thief can collect any number.
	maxCertificates = 100
	// maxSerial is RFC 5280's limit, in hexadecimal digits.
	maxSerial = 40
)

// withServer bounds one exchange with a server.
func (e *expelling) withServer(ctx context.Context, call func(context.Context, pb.AdminServiceClient) error) error {
	if e.Server == nil {
		return final{errors.New("there is no way to reach a server")}
	}
	ctx, cancel := context.WithTimeout(ctx, expelPatience/2)
	defer cancel()
	server, err := e.Server(ctx)
	if err != nil {
		return final{err}
	}
	return rpc.Explain(call(ctx, server))
}

// deny reads the logs only after the denial, so that the list has the last certificate too.
func (e *expelling) deny(ctx context.Context) error {
	if err := e.tellServers(ctx, nil); err != nil {
		return err
	}
	e.ban.Add(e.certificates(ctx)...)
	if err := e.storeBan(ctx); err != nil {
		return err
	}
	return e.record(ctx)
}

// record puts the rest of the ban's list in the audit log, if a server has answered so far.
func (e *expelling) record(ctx context.Context) error {
	if e.revision == 0 {
		return nil // that is in Left already
	}
	for part := range slices.Chunk(e.ban.Exposed[e.recorded:], audit.MaxExposed) {
		if err := e.tellServers(ctx, part); err != nil {
			return err
		}
		e.recorded += len(part)
	}
	return nil
}

func (e *expelling) tellServers(ctx context.Context, exposed []audit.Exposure) error {
	request := &pb.ExpelNodeRequest{Node: e.Node, Options: &pb.ChangeOptions{Reason: e.Reason}}
	for _, exposure := range exposed {
		sent := &pb.Exposure{Kind: string(exposure.Kind), Name: exposure.Name}
		if !exposure.Until.IsZero() {
			sent.Until = timestamppb.New(exposure.Until)
		}
		request.Exposed = append(request.Exposed, sent)
	}
	err := e.persist(ctx, min(expelPatience/6, e.Timeout), func() error {
		return e.withServer(ctx, func(ctx context.Context, server pb.AdminServiceClient) error {
			response, err := server.ExpelNode(ctx, request)
			e.revision = max(e.revision, response.GetPlan().GetRevision())
			return err
		})
	})
	if err != nil {
		e.plan.leave("the servers' part, so run this again once they answer: %v", err)
		return errLeft
	}
	return nil
}

func (e *expelling) describe(ctx context.Context) (described *pb.DescribeNodeResponse, _ error) {
	err := e.withServer(ctx, func(ctx context.Context, server pb.AdminServiceClient) (err error) {
		described, err = server.DescribeNode(ctx, &pb.DescribeNodeRequest{Node: e.Node})
		return err
	})
	return described, err
}

func (e *expelling) isDeniedIn(described *pb.DescribeNodeResponse) bool {
	return slices.ContainsFunc(described.GetDenied(), func(order *pb.NodeOrder) bool { return order.GetNode() == e.Node })
}

// denied finds a node of which nothing else is left, as when its ban has been deleted.
func (e *expelling) denied(ctx context.Context) bool {
	described, _ := e.describe(ctx) // the logs' error says that no server answers
	return e.isDeniedIn(described)
}

func (e *expelling) checkServers(ctx context.Context) error {
	if e.revision == 0 {
		return final{errors.New("no server has denied it")}
	}
	replicas, err := replica.Leases{Client: e.Client, Namespace: e.Namespace}.Live(ctx)
	if err != nil {
		return err
	}
	for i := range replicas {
		if replicas[i].Revision < e.revision {
			return fmt.Errorf("the replica %s has yet to read the denial", replicas[i].Name)
		}
	}
	described, err := e.describe(ctx)
	switch {
	case err != nil:
		return err
	case !e.isDeniedIn(described):
		return errors.New("the servers no longer deny it")
	case described.GetClusterError() != "":
		return errors.New(described.GetClusterError())
	case len(described.GetNode().GetHeldAddresses()) > 0:
		return fmt.Errorf("it still holds %s", strings.Join(described.GetNode().GetHeldAddresses(), ", "))
	}
	return nil
}

// certificates returns the node's valid ones, with the longest-lived first.
func (e *expelling) certificates(ctx context.Context) (exposed []audit.Exposure) {
	found, err := e.recordedCertificates(ctx)
	if err != nil {
		e.doubt("the list may lack some certificates: %v", err)
	}
	if served := e.servedCertificate(ctx); served != nil {
		found = append(found, served)
	}
	slices.SortStableFunc(found, func(a, b *audit.Certificate) int { return b.NotAfter.Compare(a.NotAfter) })
	if len(found) > maxCertificates {
		e.doubt("the list has only the %d certificates that last longest; `kubelet-ca audit list --valid --node %s` has all", maxCertificates, e.Node)
	}
	for _, cert := range found[:min(len(found), maxCertificates)] {
		usage := "serving"
		if cert.Usage == audit.ForClient {
			usage = "client"
		}
		exposed = append(exposed, audit.Exposure{Kind: audit.ExposedCertificate, Name: usage + " " + text.Clip(cert.Serial, maxSerial), Until: cert.NotAfter})
	}
	return exposed
}

func (e *expelling) recordedCertificates(ctx context.Context) (found []*audit.Certificate, _ error) {
	err := e.withServer(ctx, func(ctx context.Context, server pb.AdminServiceClient) error {
		logs, err := e.Logs(server)
		if err != nil {
			return err
		}
		_, err = logs.Read(ctx, &pb.ReadAuditRequest{Nodes: []string{e.Node}, Valid: true}, func(line []byte) error {
			// The query also matches an ID, an address, or another node's DNS name.
			if record := history.Decode(line); record.Certificate != nil && record.Node == e.Node {
				found = append(found, record.Certificate)
			}
			return nil
		})
		if err == nil && !logs.Complete() {
			return errors.New("the audit logs are incomplete, and `kubelet-ca audit verify` says why")
		}
		return err
	})
	return found, err
}

// servedCertificate may be older than the audit log. The node could serve anything, so it counts only if it verifies, and has its name.
func (e *expelling) servedCertificate(ctx context.Context) *audit.Certificate {
	described, _ := e.describe(ctx) // the logs' error says that no server answers
	chain, err := rpc.ParseChain(described.GetServed().GetChain())
	if err != nil || chain[0].Subject.CommonName != policy.NodePrefix+e.Node {
		return nil
	}
	roots, err := rpc.ParseChain(described.GetTrustBundle().GetCertificates())
	if err != nil || pkiutil.Verify(chain, roots, x509.ExtKeyUsageServerAuth, time.Now()) != nil {
		return nil
	}
	return audit.Describe(chain[0], "")
}
