package adminconn

import (
	"context"
	"crypto/x509"
	"slices"

	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// ServesCluster reports whether the server behind a socket is in a kubeconfig's cluster. It goes by their CAs,
// and so works while the API server is down. hostCA is the file of the cluster CA on the server's host.
func ServesCluster(ctx context.Context, socket, hostCA string, config *rest.Config) bool {
	config = rest.CopyConfig(config)
	_ = rest.LoadTLSFiles(config) // with no CA, nothing shows that it is this cluster
	theirs, _ := pkiutil.ParseCertificates(config.CAData)
	// Two clusters of one company share a root.
	theirs = rpc.WithoutIssuers(theirs)
	isTheirs := func(ca *x509.Certificate) bool {
		return slices.ContainsFunc(theirs, func(other *x509.Certificate) bool { return pkiutil.PinOf(other) == pkiutil.PinOf(ca) })
	}
	if own, err := pkiutil.ReadCertificates(hostCA); err == nil && slices.ContainsFunc(own, isTheirs) {
		return true
	}
	conn, err := Socket(ctx, socket)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	status, _ := pb.NewAdminServiceClient(conn).GetStatus(ctx, &pb.GetStatusRequest{})
	return slices.ContainsFunc(status.GetCas(), func(ca *pb.CA) bool {
		cert, err := x509.ParseCertificate(ca.GetCertificate())
		return err == nil && isTheirs(cert)
	})
}
