package kubelet

import (
	"bytes"
	"os"
	"path"
	"regexp"
	"strconv"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded"
)

// storeWinsFrom is the first minor release in which serverTLSBootstrap wins over tlsCertFile.
const storeWinsFrom = 36

// stamp matches the version that Kubernetes' build gives the linker, which stores it between two NULs.
var stamp = regexp.MustCompile(`^\x00v1\.(\d{1,3})\.\d+[-+.\w]{0,64}\x00`)

// minorVersion reads the kubelet's version from its program, or returns 0. Running the
// program would not do: it may be another host's, or need libraries that are not here.
func minorVersion(host files, program string) int {
	candidates := []string{program}
	if !path.IsAbs(program) {
		candidates = nil
		for _, dir := range []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/opt/bin"} {
			candidates = append(candidates, path.Join(dir, program))
		}
	}
	for _, name := range candidates {
		if resolved, err := host.root.Resolve(name); err == nil && path.Base(name) == "kubelet" && host.root.Exists(name) {
			minor, _ := bounded.Call(resolved, func() (int, error) { return scanVersion(resolved) })
			return minor
		}
	}
	return 0
}

func scanVersion(program string) (minor int, _ error) {
	// A kubelet has about 70 MB, so it is read in pieces, which overlap by more than a stamp.
	const maxProgram, piece, overlap = 512 << 20, 1 << 20, 128
	if info, err := os.Stat(program); err != nil || !info.Mode().IsRegular() {
		return 0, err
	}
	file, err := os.Open(program)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	buffer := make([]byte, piece+overlap)
	for offset := int64(0); offset < maxProgram && err == nil; offset += piece {
		var n int
		n, err = file.ReadAt(buffer, offset)
		for rest := buffer[:n]; ; rest = rest[1:] {
			at := bytes.Index(rest, []byte("\x00v1."))
			if at < 0 {
				break
			}
			rest = rest[at:]
			if match := stamp.FindSubmatch(rest); match != nil {
				found, _ := strconv.Atoi(string(match[1]))
				minor = max(minor, found) // a library may have a stamp of its own, with a lower number
			}
		}
	}
	return minor, nil
}
