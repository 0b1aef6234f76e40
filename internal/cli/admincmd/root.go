// Package admincmd is the command line of kubelet-ca.
package admincmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/cli/expirycmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/rpc"
	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

// apiTimeout bounds each request to Kubernetes.
const apiTimeout = 30 * time.Second

// Config is the settings that all commands share.
type Config struct {
	Socket     string `key:"socket" flag:"socket" help:"the server's admin socket. By default /run/kubelet-ca/admin.sock, if it exists and your kubeconfig is not another cluster's"`
	Kubeconfig string `key:"kubeconfig" flag:"kubeconfig" help:"as for kubectl"`
	Context    string `key:"context" flag:"context" help:"as for kubectl"`
	Namespace  string `key:"namespace" flag:"namespace" help:"the servers' namespace"`
	Address    string `key:"address" flag:"address" help:"a server's HOST:PORT, such as a tunnel's, in place of those that the cluster lists"`
}

// Default returns the settings for a cluster that has the chart's defaults.
func Default() Config { return Config{Namespace: serverconfig.DefaultNamespace} }

// New returns the command.
func New() *cobra.Command {
	root := &cobra.Command{Use: "kubelet-ca", Short: "Turn on verification of kubelets, rotate their CA, and show what is wrong"}
	settings.AddFlags(root.PersistentFlags(), Default())
	root.PersistentFlags().Lookup("namespace").Shorthand = "n"
	root.AddCommand(
		group("ca", "Show and rotate the CAs that sign kubelet certificates", caStatus(), caStage(), caPromote(), caRetire(), caRotate(), caForget(), caDropIssuers(), caCSR(), caBundle()),
		group("nodes", "Show what kubelets serve, and give orders about them", nodesList(), nodesDescribe(), nodesAllow(), nodesDeny(), nodesExpel(), nodesRelease(), nodesReissue(), nodesRenew()),
		group("audit", "Search and verify the record of what the servers issued, refused and changed", auditList(), auditVerify(), auditAcceptLoss()),
		keysetGroup(),
		expirycmd.New(),
		inspectCommand(),
		doctorCommand(),
		valuesCommand(),
		enableCommand(),
		disableCommand(),
		restartVerifiers(),
	)
	return root
}

func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short}
	cmd.AddCommand(commands...)
	return cmd
}

func loadConfig(cmd *cobra.Command) (Config, error) {
	config, err := settings.Load(cmd.Flags(), Default(), "")
	return config, term.Usage(err)
}

func (c Config) restConfig() (*rest.Config, error) {
	config, err := kube.Load(c.Kubeconfig, c.Context)
	if err == nil {
		config.Timeout = apiTimeout
	}
	return config, err
}

// besideServer is restConfig for a command that has reached a server. Beside a socket, a kubeconfig that happens to be there may be another cluster's.
func (c Config) besideServer(cmd *cobra.Command) (*rest.Config, error) {
	if c.Socket != "" && !cmd.Flags().Changed("kubeconfig") {
		return nil, errors.New("a socket reaches only its own replica; give --kubeconfig instead")
	}
	return c.restConfig()
}

func (c Config) dial(ctx context.Context) (*grpc.ClientConn, error) {
	if c.Socket != "" {
		return adminconn.Socket(ctx, c.Socket)
	}
	config, err := c.restConfig()
	if _, absent := os.Stat(serverconfig.DefaultSocket); absent == nil && cmp.Or(c.Kubeconfig, c.Context, c.Address) == "" {
		if err != nil || adminconn.ServesCluster(ctx, serverconfig.DefaultSocket, serverconfig.Default().CACert, config) {
			// Only root may use the socket, and a server that has died leaves it behind.
			if conn, socketErr := adminconn.Socket(ctx, serverconfig.DefaultSocket); socketErr == nil || err != nil {
				return conn, socketErr
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("there is no admin socket to use (--socket), and %w", err)
	}
	return adminconn.Remote(ctx, config, c.Namespace, c.Address)
}

// withAdmin returns a RunE that calls work with a connection to a server.
func withAdmin(work func(cmd *cobra.Command, args []string, admin pb.AdminServiceClient) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		config, err := loadConfig(cmd)
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("socket") && cmd.Flags().Changed("kubeconfig") {
			return term.Usagef("give --socket or --kubeconfig, not both")
		}
		if cmd.Flags().Changed("kubeconfig") {
			config.Socket = "" // a flag outranks a variable
		}
		conn, err := config.dial(cmd.Context())
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		return rpc.Explain(work(cmd, args, pb.NewAdminServiceClient(conn)))
	}
}

// cluster returns the kubeconfig's cluster. Its server is never the one behind the default socket, which may be another cluster's.
func (c Config) cluster() (*doctor.Cluster, error) {
	restConfig, err := c.restConfig()
	if err != nil {
		return nil, err
	}
	cluster, err := doctor.Connect(restConfig)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var conn *grpc.ClientConn // it lasts as long as the command
	cluster.Namespace = c.Namespace
	cluster.Server = func(ctx context.Context) (_ pb.AdminServiceClient, err error) {
		mu.Lock()
		defer mu.Unlock()
		if conn == nil && c.Socket != "" {
			conn, err = adminconn.Socket(ctx, c.Socket)
		} else if conn == nil {
			conn, err = adminconn.Remote(ctx, restConfig, c.Namespace, c.Address)
		}
		return pb.NewAdminServiceClient(conn), err
	}
	return cluster, nil
}
