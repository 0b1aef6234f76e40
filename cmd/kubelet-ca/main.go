// Command kubelet-ca rotates the CA, and shows what is wrong with a cluster's certificates.
package main

import (
	"os"

	"github.com/kubeletca/kubelet-ca/internal/cli/admincmd"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
)

func main() { os.Exit(term.Main(admincmd.New())) }
