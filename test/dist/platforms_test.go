//go:build e2e

package dist_test

import (
	"debug/elf"
	"debug/macho"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// TestEveryPlatform builds all that a tag publishes, and takes the programs of the arm64 images through one issuance.
func TestEveryPlatform(t *testing.T) {
	r := release(t.TempDir())
	run(t, checkout(t), nil, "make", "dist", "DIST="+string(r), "VERSION="+stamp, "REGISTRY="+registry)
	run(t, string(r), nil, "sha256sum", "--check", "--strict", "SHA256SUMS")

	for arch, cpu := range map[string]macho.Cpu{"amd64": macho.CpuAmd64, "arm64": macho.CpuArm64} {
		file := testpki.Must(macho.Open(r.path(admin + "_" + tag + "_darwin_" + arch)))
		expect.Equal(t, file.Cpu, cpu)
		expect.OK(t, file.Close())
	}
	enrol(t, programs{admin: emulate(t, r, server, admin), agent: emulate(t, r, agent, agent), server: emulate(t, r, server, server)})
}

// emulate returns a script that runs a program from an arm64 image under qemu-user. The kernel is told of no new format.
func emulate(t *testing.T, r release, image, program string) string {
	t.Helper()
	_, files := readImage(t, r.image(image), "arm64")
	binary := filepath.Join(t.TempDir(), program)
	expect.OK(t, os.WriteFile(binary, fileOf(t, files, "usr/bin/"+program), 0o700))
	file := testpki.Must(elf.Open(binary))
	expect.Equal(t, file.Machine, elf.EM_AARCH64)
	expect.OK(t, file.Close())

	qemu := strings.TrimSpace(run(t, ".", nil, "sh", "-c", "command -v qemu-aarch64-static"))
	script := binary + ".sh"
	expect.OK(t, os.WriteFile(script, []byte("#!/bin/sh\nexec '"+qemu+"' \"${0%.sh}\" \"$@\"\n"), 0o700))
	return script
}
