package admincmd

import (
	"errors"
	"io"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/values"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/awsconf"
)

func valuesCommand() *cobra.Command {
	var noKey bool
	command := &cobra.Command{
		Use: "values", Short: "Read the cluster, and print values for the Helm chart", Args: cobra.NoArgs,
		Long: "Read the cluster, and print values for the Helm chart, with a comment on each guess.\n\n" +
			"It tries them on each Node as a server would. If the control plane is on AWS, it reads EC2 and IAM with your credentials.\n" +
			"It changes nothing. It exits 1 if a Node would be refused, or you must add something, and says what to do.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := loadConfig(cmd)
			if err != nil {
				return err
			}
			cluster, err := config.cluster()
			if err != nil {
				return err
			}
			proposal, err := values.Propose(cmd.Context(), cluster, noKey, awsconf.LoadOffline)
			if err != nil {
				return err
			}
			_, err = io.WriteString(cmd.OutOrStdout(), proposal.String())
			for _, missing := range proposal.Missing {
				err = errors.Join(err, errors.New(missing))
			}
			return err
		},
	}
	command.Flags().BoolVar(&noKey, "no-key", false, "propose servers that only approve, even where they could have the CA's key")
	return command
}
