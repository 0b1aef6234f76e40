package cli_test

import (
	"fmt"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kubeletca/kubelet-ca/internal/cli/admincmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/agentcmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/democmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/servercmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/config/agentconfig"
	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/demo"
	"github.com/kubeletca/kubelet-ca/test/released"
)

func flagsOf(cmd *cobra.Command) []string {
	lines := []string{cmd.CommandPath()}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		name := cmd.CommandPath() + " --" + flag.Name
		lines = append(lines, name+" "+flag.Value.Type())
		if flag.Shorthand != "" {
			lines = append(lines, name+" is -"+flag.Shorthand)
		}
		if flag.DefValue != "" {
			lines = append(lines, name+" defaults to "+flag.DefValue)
		}
	})
	for _, child := range cmd.Commands() {
		lines = append(lines, flagsOf(child)...)
	}
	return lines
}

func TestReleasedFlags(t *testing.T) {
	released.Keep(t, "flags", flagsOf(admincmd.New()), flagsOf(agentcmd.New()), flagsOf(servercmd.New()), flagsOf(democmd.New()),
		released.Values[term.Format](t, "--output"))
}

func keysOf[T any](program string, defaults T) []string {
	var lines []string
	for _, s := range settings.List(&defaults) {
		name := program + " " + s.Key
		lines = append(lines, released.Fields(name, s.Value.Type(), "key")...)
		for _, variable := range s.Variables() {
			lines = append(lines, name+" is $"+variable)
		}
		if !s.Value.IsZero() {
			lines = append(lines, fmt.Sprint(name, " defaults to ", s.Value.Interface()))
		}
	}
	return lines
}

func TestReleasedConfigKeys(t *testing.T) {
	released.Keep(t, "config-keys",
		keysOf("server", serverconfig.Default()), keysOf("agent", agentconfig.Default()), keysOf("admin", admincmd.Default()), keysOf("demo", demo.Default()),
		released.Values[serverconfig.CSRMode](t, "server csr.mode"), released.Values[serverconfig.Store](t, "server keyset.store"),
		released.Values[policy.SourceAddress](t, "server policy.sourceAddress"), released.Values[agentconfig.Mode](t, "agent mode"),
		released.Values[settings.LogFormat](t, "log.format"))
}
