package admincmd

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// caSource is the flags that say where a new CA comes from.
type caSource struct {
	keyType, cert, key, kmsKey string
	lifetime                   time.Duration
}

func addCASource(cmd *cobra.Command) *caSource {
	s, flags := &caSource{}, cmd.Flags()
	flags.StringVar(&s.keyType, "key-type", "p256", "the key to generate: p256, rsa2048 or rsa4096")
	flags.StringVar(&s.cert, "cert", "", "import the CA in this `file`, with its issuers if it is an intermediate")
	flags.StringVar(&s.key, "key", "", "that CA's key: a `path` on every server's host, which is never copied")
	flags.StringVar(&s.kmsKey, "kms-key", "", "make the CA for this AWS KMS signing key, by `ARN`")
	flags.DurationVar(&s.lifetime, "ca-lifetime", 10*365*24*time.Hour, "how long a CA that is not imported lasts")
	cmd.MarkFlagsMutuallyExclusive("key-type", "cert", "kms-key")
	cmd.MarkFlagsMutuallyExclusive("ca-lifetime", "cert")
	_ = cmd.RegisterFlagCompletionFunc("key-type", cobra.FixedCompletions([]string{"p256", "rsa2048", "rsa4096"}, cobra.ShellCompDirectiveNoFileComp))
	return s
}

func (s *caSource) request(options *pb.ChangeOptions) (*pb.StageCARequest, error) {
	request := &pb.StageCARequest{Options: options, Lifetime: durationpb.New(s.lifetime)}
	switch {
	case s.key != "" && s.cert == "":
		return nil, term.Usagef("--key needs --cert")
	case s.cert != "":
		// Only certificates are sent, even if the file holds the key too.
		certs, err := pkiutil.ReadCertificates(s.cert)
		if err != nil {
			return nil, err
		}
		imported := &pb.ImportedCA{Certificates: pkiutil.EncodeCertificates(certs...), KeyFile: s.key}
		if _, err := os.Stat(s.key); err == nil {
			if imported.KeyFile, err = filepath.Abs(s.key); err != nil {
				return nil, err
			}
		}
		request.Source = &pb.StageCARequest_Imported{Imported: imported}
	case s.kmsKey != "":
		request.Source = &pb.StageCARequest_KmsKeyArn{KmsKeyArn: s.kmsKey}
	default:
		name := strings.ToUpper(strings.ReplaceAll(s.keyType, "-", ""))
		if name == "RSA" {
			name = "RSA2048"
		}
		keyType := pb.KeyType(pb.KeyType_value["KEY_TYPE_"+name])
		if keyType == pb.KeyType_KEY_TYPE_UNSPECIFIED {
			return nil, term.Usagef("--key-type %q is not p256, rsa2048 or rsa4096", s.keyType)
		}
		request.Source = &pb.StageCARequest_Generate{Generate: keyType}
	}
	return request, nil
}

func caStage() *cobra.Command {
	cmd := &cobra.Command{
		Use: "stage", Short: "Add a new CA to the trust bundle; it signs nothing yet", Args: cobra.NoArgs,
		Long: "Add a new CA to the trust bundle; it signs nothing yet.\n\n" +
			"Each trusted CA whose key is at hand cross-signs it. Undo this with `ca retire`.\n" +
			"With --cert alone, a retired CA is trusted again, but cannot sign.",
	}
	source := addCASource(cmd)
	return changing(cmd, true, "kubelet-ca ca promote", func(ctx context.Context, admin pb.AdminServiceClient, _ []string, options *pb.ChangeOptions) (*planReport, error) {
		request, err := source.request(options)
		if err != nil {
			return nil, err
		}
		response, err := admin.StageCA(ctx, request)
		return reportOf(response.GetPlan()), err
	})
}

func addVerifiersReady(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("verifiers-ready", false, "attest that every verifier has the current bundle; this is audited")
}

func addDropCross(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("drop-cross-certificates", false, "also stop sending the old CA's cross certificates, which verifiers that know only it need")
}

func caPromote() *cobra.Command {
	cmd := &cobra.Command{
		Use: "promote [CA]", Short: "Sign with the staged CA, or the one named, from now on", Args: cobra.MaximumNArgs(1),
		Long: "Sign with the staged CA, or the one named, from now on.\n\nUndo this by promoting the old CA.",
	}
	ready := addVerifiersReady(cmd)
	const next = "once the kubelets have renewed, kubelet-ca ca retire"
	return changing(cmd, true, next, func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		response, err := admin.PromoteCA(ctx, &pb.PromoteCARequest{Options: options, CaId: strings.Join(args, ""), VerifiersReady: *ready})
		return reportOf(response.GetPlan()), err
	})
}

func caRetire() *cobra.Command {
	cmd := &cobra.Command{
		Use: "retire [CA]", Short: "Take a CA out of the trust bundle, once no kubelet needs it", Args: cobra.MaximumNArgs(1),
		Long: "Take a CA out of the trust bundle, once no kubelet needs it.\n\n" +
			"A generated key is destroyed. Staging the certificate again restores trust, but not signing.",
	}
	ready, drop := addVerifiersReady(cmd), addDropCross(cmd)
	return changing(cmd, true, "", func(ctx context.Context, admin pb.AdminServiceClient, args []string, options *pb.ChangeOptions) (*planReport, error) {
		response, err := admin.RetireCA(ctx, &pb.RetireCARequest{Options: options, CaId: strings.Join(args, ""), VerifiersReady: *ready, DropCrossCertificates: *drop})
		return reportOf(response.GetPlan()), err
	})
}
