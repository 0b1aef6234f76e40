package admincmd

import (
	"bufio"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/rollout"
)

const aboutPods = "It works through a short-lived Pod on each host, which it makes with your credentials. It shows its\n" +
	"plan and asks first, and can be interrupted and run again. It exits 1 if it leaves anything undone."

// addPodFlags adds the flags of every command that changes hosts through Pods.
func addPodFlags(cmd *cobra.Command) *rollout.Rollout {
	r := &rollout.Rollout{}
	addTaskFlags(cmd, r)
	cmd.Flags().IntVar(&r.MaxUnavailable, "max-unavailable", 5, "how many kubelets may restart at once, after the first")
	return r
}

func addTaskFlags(cmd *cobra.Command, r *rollout.Rollout) {
	cmd.Flags().StringVar(&r.Image, "image", "", "the agent's `image` (default: the one that the chart names)")
	cmd.Flags().DurationVar(&r.Timeout, "timeout", 3*time.Minute, "how long each program has to come back before it is put back as it was")
}

func connect(cmd *cobra.Command, r *rollout.Rollout) error {
	if r.MaxUnavailable < 1 || r.Timeout < time.Second {
		return term.Usagef("--max-unavailable must be at least 1, and --timeout at least 1s")
	}
	config, err := loadConfig(cmd)
	if err == nil {
		r.Cluster, err = config.cluster()
	}
	return err
}

type planner func(ctx context.Context, args []string) (*rollout.Plan, error)

// rolling is planning for a command whose plan depends on what an earlier command's Pods have done to the hosts.
func rolling(cmd *cobra.Command, r *rollout.Rollout, output *term.Output, makePlan planner) *cobra.Command {
	return planning(cmd, r, output, func(ctx context.Context, args []string) (*rollout.Plan, error) {
		if dryRun, _ := cmd.Flags().GetBool("dry-run"); !dryRun {
			if err := r.Settle(ctx); err != nil {
				return nil, err
			}
		}
		return makePlan(ctx, args)
	})
}

// planning completes a command that shows a plan, asks, and carries it out.
func planning(cmd *cobra.Command, r *rollout.Rollout, output *term.Output, makePlan planner) *cobra.Command {
	dryRun := cmd.Flags().Bool("dry-run", false, "show the plan, and change nothing")
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx := cmd.Context()
		r.Progress = term.NewProgress(cmd.ErrOrStderr())
		if err := connect(cmd, r); err != nil {
			return err
		}
		plan, err := makePlan(ctx, args)
		if err != nil {
			return err
		}
		if !*dryRun && len(plan.Steps) > 0 {
			if err := confirm(cmd, plan, *yes); err != nil {
				return err
			}
			if err := r.Run(ctx, plan); err != nil {
				return errors.Join(output.Write(cmd.OutOrStdout(), plan), err)
			}
		}
		return output.WriteVerdict(cmd.OutOrStdout(), plan, len(plan.Left) == 0)
	}
	return cmd
}

func confirm(cmd *cobra.Command, plan *rollout.Plan, yes bool) error {
	if err := printAside(cmd, plan); err != nil || yes {
		return err
	}
	cmd.PrintErr("Go ahead? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // no input is no consent
		answers <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answers:
		if slices.Contains([]string{"y", "yes"}, answer) {
			return nil
		}
	case <-cmd.Context().Done():
	}
	return errors.New("nothing was changed; --yes goes ahead without asking")
}

const aboutControlPlane = "Where kube-apiserver or kube-controller-manager cannot be changed, it says so and does the rest. That\n" +
	"counts as undone only if you gave that program's flag."

func addSwitchFlags(cmd *cobra.Command) *rollout.Rollout {
	r, flags := addPodFlags(cmd), cmd.Flags()
	addSelector(cmd, &r.Selector)
	flags.Bool("api-server", true, "change whether kube-apiserver verifies kubelets, which restarts it on one host at a time; =false leaves it alone")
	flags.Bool("controller-manager", true, "change whether kube-controller-manager signs kubelets' serving certificates; =false leaves it alone")
	cmd.PreRun = func(*cobra.Command, []string) {
		r.APIServer = wantOf(flags.Lookup("api-server"))
		r.ControllerManager = wantOf(flags.Lookup("controller-manager"))
	}
	return r
}

func wantOf(flag *pflag.Flag) rollout.Want {
	switch {
	case !flag.Changed:
		return rollout.IfPossible
	case flag.Value.String() == "true":
		return rollout.Always
	}
	return rollout.Never
}

func enableCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "enable", Short: "Give every kubelet a certificate, and have metrics-server and kube-apiserver verify them", Args: cobra.NoArgs,
		Long: "Give every kubelet a certificate, have metrics-server and kube-apiserver verify them, and stop\n" +
			"kube-controller-manager signing such certificates. With --export, it changes nothing, and writes\n" +
			"each change for Helm, kustomize or whatever else owns the object.\n\n" + aboutPods + "\n\n" + aboutControlPlane,
	}
	r := addSwitchFlags(cmd)
	cmd.Flags().StringVar(&r.APIServerCA, "api-server-ca", "",
		"the `file` that kube-apiserver is to trust: the servers' bundle, or one that it mounts already (default: the cluster CA's, if that has only the bundle's CAs)")
	dir := cmd.Flags().String("export", "", "change nothing, and write each change to this `folder` in its owner's format")
	output := term.AddOutput(cmd)
	rolling(cmd, r, output, func(ctx context.Context, _ []string) (*rollout.Plan, error) { return r.PlanEnable(ctx) })
	cmd.MarkFlagsMutuallyExclusive("export", "dry-run")
	cmd.MarkFlagsMutuallyExclusive("export", "selector")
	enable := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if r.APIServerCA != "" && r.APIServer == rollout.Never {
			return term.Usagef("give --api-server-ca or --api-server=false, not both")
		}
		if r.APIServerCA != "" {
			r.APIServer = rollout.Always
		}
		if cmd.Flags().Changed("export") {
			return export(cmd, r, *dir, output)
		}
		return enable(cmd, args)
	}
	return cmd
}

func export(cmd *cobra.Command, r *rollout.Rollout, dir string, output *term.Output) error {
	if dir == "" {
		return term.Usagef("--export needs a folder")
	}
	r.Progress = term.NewProgress(cmd.ErrOrStderr())
	if err := connect(cmd, r); err != nil {
		return err
	}
	written, err := r.Export(cmd.Context(), dir)
	if err != nil {
		return err
	}
	return output.WriteVerdict(cmd.OutOrStdout(), written, len(written.Left) == 0)
}

func disableCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "disable", Short: "Undo what enable did, in the reverse order", Args: cobra.NoArgs,
		Long: "Undo what enable did, in the reverse order.\n\n" + aboutPods + "\n\n" + aboutControlPlane,
	}
	r := addSwitchFlags(cmd)
	cmd.Flags().BoolVar(&r.IgnoreMonitors, "ignore-monitors", false, "go on though a ServiceMonitor or PodMonitor verifies kubelets, whose scrapes will then fail")
	return rolling(cmd, r, term.AddOutput(cmd), func(ctx context.Context, _ []string) (*rollout.Plan, error) { return r.PlanDisable(ctx) })
}

func nodesRenew() *cobra.Command {
	cmd := &cobra.Command{
		Use: "renew NODE...|--all", Short: "Have kubelets replace their certificates now, with no agent",
		Long: "Have kubelets replace their certificates now, with no agent. Each kubelet restarts.\n\n" + aboutPods,
	}
	nodesOrAll(cmd, nil)
	r := addPodFlags(cmd)
	addSelector(cmd, &r.Selector)
	return rolling(cmd, r, term.AddOutput(cmd), r.PlanRenewal)
}

func restartVerifiers() *cobra.Command {
	cmd := &cobra.Command{
		Use: "restart-verifiers", Short: "Have metrics-server and kube-apiserver trust the current bundle, and no retired CA", Args: cobra.NoArgs,
		Long: "Restart each metrics-server and kube-apiserver that has not read the current bundle. One that\n" +
			"would go on trusting a retired cluster CA is pointed at the bundle.\n\n" + aboutPods,
	}
	r := addPodFlags(cmd)
	return rolling(cmd, r, term.AddOutput(cmd), func(ctx context.Context, _ []string) (*rollout.Plan, error) { return r.PlanRestarts(ctx) })
}
