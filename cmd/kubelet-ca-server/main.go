// Command kubelet-ca-server issues kubelet serving certificates to EC2 instances.
package main

import (
	"os"

	"github.com/kubeletca/kubelet-ca/internal/cli/servercmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
)

func main() { os.Exit(term.Main(servercmd.New())) }
