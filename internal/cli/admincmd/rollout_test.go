package admincmd

import (
	"testing"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/rollout"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestTheControlPlaneIsChangedUnlessTheOperatorOptsOut(t *testing.T) {
	for flag, want := range map[string][]rollout.Want{
		"--timeout=1m":               {rollout.IfPossible, rollout.IfPossible},
		"--api-server":               {rollout.Always, rollout.IfPossible},
		"--api-server=false":         {rollout.Never, rollout.IfPossible},
		"--controller-manager=false": {rollout.IfPossible, rollout.Never},
	} {
		cmd := &cobra.Command{Run: func(*cobra.Command, []string) {}}
		r := addSwitchFlags(cmd)
		cmd.SetArgs([]string{flag})
		expect.OK(t, cmd.Execute())
		expect.Equal(t, []rollout.Want{r.APIServer, r.ControllerManager}, want)
	}
}
