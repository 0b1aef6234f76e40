// Command kubelet-ca-demo runs the server and agents against a simulated AWS, on loopback.
package main

import (
	"os"

	"github.com/kubeletca/kubelet-ca/internal/cli/democmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
)

func main() { os.Exit(term.Main(democmd.New())) }
