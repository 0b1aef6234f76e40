//go:build e2e

package vpc

import (
	"crypto/rand"
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// programsDir holds programs on every host, and in every container.
const programsDir = "/opt/lab"

var programs = []string{"etcd", "helm", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubectl", "kubelet", "metrics-server"}

var iptablesNames = []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"}

// maskedUnits would reach for the real machine, or only cost time.
var maskedUnits = []string{
	"console-getty.service", "getty.target", "systemd-binfmt.service", "systemd-modules-load.service", "systemd-pstore.service", "systemd-sysctl.service",
	"dev-hugepages.mount", "proc-sys-fs-binfmt_misc.automount", "sys-fs-fuse-connections.mount",
	"sys-kernel-config.mount", "sys-kernel-debug.mount", "sys-kernel-tracing.mount", "timers.target",
}

//go:embed disk
var diskFiles embed.FS

// formatDisk lays out the host's directory as becomeInit expects it, with a node image on the disk.
func (m *Machine) formatDisk() {
	disk := m.dir + "/disk"
	link := func(path, target string) {
		m.Must(os.MkdirAll(filepath.Dir(path), 0o755))
		m.Must(os.Symlink(target, path))
	}
	write := func(path, content string) { m.Must(os.Chmod(m.Write(disk+path, content), 0o644)) }

	link(m.dir+"/debian", m.debian)
	link(m.dir+"/share", m.Share)
	link(m.dir+"/programs", m.programs)
	m.Must(os.Mkdir(m.dir+"/work", 0o755))
	m.Run("cp", "--archive", m.debian+"/var", m.dir)
	m.Must(os.CopyFS(disk, testpki.Must(fs.Sub(diskFiles, "disk"))))

	for _, name := range programs {
		link(disk+"/usr/bin/"+name, programsDir+"/"+name)
	}
	// kubeadm 1.30 asks crictl whether the runtime is up and has the images. Both hold.
	link(disk+"/usr/bin/crictl", "true")
	// The nftables back end needs more of the kernel.
	for _, name := range iptablesNames {
		link(disk+"/etc/alternatives/"+name, "/usr/sbin/xtables-legacy-multi")
	}
	for _, unit := range maskedUnits {
		link(disk+"/etc/systemd/system/"+unit, os.DevNull)
	}
	link(disk+"/etc/systemd/system/multi-user.target.wants/kubelet.service", "/usr/lib/systemd/system/kubelet.service")

	write("/etc/hostname", m.Name+"\n")
	write("/etc/machine-id", fmt.Sprintf("%x\n", rand.Text()[:16]))
	write("/etc/hosts", fmt.Sprintf("127.0.0.1 localhost\n%s %s\n%s %s\n", m.IP, m.Name, address(0), ServerName))
	write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=5s\nDefaultEnvironment="+strings.Join(awsEndpoints, " ")+"\n")
	write("/etc/ssl/certs/ca-certificates.crt", string(m.registryCA.CertPEM()))
	write("/etc/containerd/base-spec.json", m.baseSpec())
	write("/etc/cni/net.d/10-lab.conflist", fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "dataDir": "/run/pod-addresses", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}}]}`, podRange(m.number)))
}

// baseSpec is what containerd starts each container from. Through it the manual's commands
// run unchanged, and their Pods still call the simulated AWS.
func (v *VPC) baseSpec() string {
	var spec map[string]any
	v.Must(json.Unmarshal([]byte(v.Run("chroot", v.debian, "ctr", "oci", "spec")), &spec))
	unstructured.RemoveNestedField(spec, "process", "rlimits")
	v.Must(unstructured.SetNestedStringSlice(spec, awsEndpoints, "process", "env"))
	mounts, _, err := unstructured.NestedSlice(spec, "mounts")
	v.Must(err)
	spec["mounts"] = append(mounts, map[string]any{"source": programsDir, "destination": programsDir, "type": "bind", "options": []string{"rbind", "ro"}})
	return string(testpki.Must(json.Marshal(spec)))
}
