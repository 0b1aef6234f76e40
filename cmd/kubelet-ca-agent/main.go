// Command kubelet-ca-agent installs a node's kubelet serving certificate, and keeps it valid.
package main

import (
	"os"

	"github.com/kubeletca/kubelet-ca/internal/cli/agentcmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
)

func main() { os.Exit(term.Main(agentcmd.New())) }
