package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
)

// A program is a directory of cmd/.
type program string

const (
	admin  program = "kubelet-ca"
	agent  program = "kubelet-ca-agent"
	server program = "kubelet-ca-server"
)

// maxAgentSize is in bytes. The agent ships in every node image.
const maxAgentSize = 20_000_000

// path is where packages and images put p, and where the systemd units expect it.
func (p program) path() string { return "/usr/bin/" + string(p) }

func (p program) summary() string {
	return map[program]string{
		admin:  "Rotate the kubelets' CA, and show what is wrong with a cluster's certificates",
		agent:  "Install a node's kubelet serving certificate, and keep it valid",
		server: "Issue kubelet serving certificates to a cluster's machines",
	}[p]
}

func (r *release) binary(p program, target platform) string { return r.artifact(p, target.suffix()) }

func (r *release) buildBinaries(ctx context.Context) error {
	for _, target := range r.platforms {
		for _, p := range target.programs() {
			if err := r.compile(ctx, p, target, r.binary(p, target)); err != nil {
				return err
			}
			if p == agent {
				if err := checkAgentSize(r.binary(p, target)); err != nil {
					return fmt.Errorf("%s: %w", target, err)
				}
			}
		}
	}
	return nil
}

func (r *release) compile(ctx context.Context, p program, target platform, out string) error {
	fmt.Fprintf(os.Stderr, "building %s for %s\n", p, target)
	// The Makefile says what the tag is for.
	args := []string{"build", "-tags", "grpcnotrace", "-o", out, "-ldflags", "-s -w -X " + module + "/internal/config/version.stamp=" + r.version.stamp}
	build := exec.CommandContext(ctx, "go", append(args, "./cmd/"+string(p))...)
	build.Dir = r.root
	build.Stdout = os.Stderr
	build.Stderr = os.Stderr
	// The builder's own preferences must not show in the bytes.
	build.Env = append(os.Environ(),
		"GOOS="+target.os, "GOARCH="+target.arch, "GOAMD64=v1", "GOARM64=v8.0",
		"CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false", "GOWORK=off")
	if err := build.Run(); err != nil {
		return fmt.Errorf("building %s for %s: %w", p, target, err)
	}
	return nil
}

func checkAgentSize(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.Size() > maxAgentSize {
		return fmt.Errorf("the agent is %d bytes, over the limit of %d; `go tool nm -size -sort size` on an unstripped one shows what weighs most", info.Size(), maxAgentSize)
	}
	return nil
}
