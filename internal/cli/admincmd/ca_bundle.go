package admincmd

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/rotate"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

type bundleReport struct {
	PEM       string    `json:"pem"`
	Pins      []string  `json:"pins"`
	ChangedAt time.Time `json:"changedAt"`

	pinsOnly bool
}

func (r *bundleReport) Print(page *term.Page) {
	lines := r.Pins
	if !r.pinsOnly {
		lines = strings.Split(strings.TrimSpace(r.PEM), "\n")
	}
	for _, line := range lines {
		page.Linef("%s", line)
	}
}

func caBundle() *cobra.Command {
	cmd := &cobra.Command{Use: "bundle", Short: "Print the trust bundle as PEM", Args: cobra.NoArgs}
	pins := cmd.Flags().Bool("pins", false, "print each CA's pin instead, for the agent's --ca-pin")
	id := cmd.Flags().String("ca", "", "print just this CA, even if it is retired")
	output := term.AddOutput(cmd)
	cmd.RunE = withAdmin(func(cmd *cobra.Command, _ []string, admin pb.AdminServiceClient) error {
		status, err := admin.GetStatus(cmd.Context(), &pb.GetStatusRequest{})
		if err != nil {
			return err
		}
		if status.GetRevision() == 0 {
			return fmt.Errorf("%w: %s", rotate.ErrNoKeyset, status.GetStoreError())
		}
		ders := status.GetTrustBundle().GetCertificates()
		if *id != "" {
			ders = nil
			for _, ca := range status.GetCas() {
				if strings.HasPrefix(ca.GetId(), *id) {
					ders = append(ders, ca.GetCertificate())
				}
			}
			if len(ders) != 1 {
				return fmt.Errorf("%d CAs have an ID that starts with %q", len(ders), *id)
			}
		}
		certs, err := rpc.ParseChain(ders)
		if err != nil {
			return err
		}
		report := &bundleReport{PEM: string(pkiutil.EncodeCertificates(certs...)), ChangedAt: status.GetTrustBundle().GetChangedAt().AsTime(), pinsOnly: *pins}
		for _, cert := range certs {
			report.Pins = append(report.Pins, pkiutil.PinOf(cert).String())
		}
		return output.Write(cmd.OutOrStdout(), report)
	})
	return cmd
}
