package adminconn

import (
	"bytes"
	"context"
	"slices"

	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/text/textfile"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// partSize is half of what one message may hold on a server's TLS port.
const partSize = 32 << 10

// carriesKeys marks the context of a call that no keyless server may get.
type carriesKeys struct{}

// Restore restores a backup, which it sends in parts.
func Restore(ctx context.Context, admin pb.AdminServiceClient, backup []byte, options *pb.ChangeOptions) (*pb.Plan, error) {
	ctx, cancel := context.WithTimeout(ctx, rpc.AdminTimeout)
	defer cancel()
	if bytes.Contains(textfile.Normalize(backup), []byte("PRIVATE KEY")) {
		ctx = context.WithValue(ctx, carriesKeys{}, true)
	}
	stream, err := admin.UploadKeyset(ctx)
	if err != nil {
		return nil, err
	}
	for part := range slices.Chunk(backup, partSize) {
		// Send fails only once the stream has ended, and CloseAndRecv then says why.
		if stream.Send(&pb.UploadKeysetRequest{Options: options, Part: part}) != nil {
			break
		}
	}
	response, err := stream.CloseAndRecv()
	return response.GetPlan(), err
}
