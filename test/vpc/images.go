//go:build e2e

package vpc

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"runtime"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

// ShellImage sleeps, and has busybox.
const ShellImage = "lab.invalid/pause:lab"

const imagesFile = "kubernetes-images.tar"

// layerScript runs in the hosts' root file system, and packs busybox, and iptables with its libraries.
const layerScript = `
files="/bin/busybox /usr/sbin/xtables-legacy-multi /usr/sbin/conntrack $(echo /usr/lib/*/xtables/*.so /lib/*/libresolv.so.2 /lib/*/libpthread.so.0)"
libraries=$(ldd $files 2>&- | sed -n 's|^\t[^/]*\(/[^ ]*\) (0x.*|\1|p' | sort -u)
tar --create --dereference --hard-dereference $files $libraries`

// buildImages writes one archive with every image that Kubernetes would pull. They share a small
// layer, whose links lead to the real programs in programsDir, so a host imports them in a moment.
func (v *VPC) buildImages() {
	dir := v.Dir + "/images"
	layer := v.Write(dir+"/layer.tar", v.Run("chroot", v.debian, "sh", "-c", layerScript))
	v.Must(os.MkdirAll(dir+"/links/usr/local/bin", 0o755))
	link := func(name, target string) { v.Must(os.Symlink(target, dir+"/links/usr/local/bin/"+name)) }
	for _, name := range programs {
		link(name, programsDir+"/"+name)
	}
	for _, name := range iptablesNames {
		link(name, "/usr/sbin/xtables-legacy-multi")
	}
	v.Run("tar", "--append", "--file", layer, "--directory", dir+"/links", "usr/local")
	layerID := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(v.Read(layer))))

	type image struct {
		Config           string
		RepoTags, Layers []string
	}
	var manifest []image
	files := []string{"manifest.json", "layer.tar"}
	add := func(entrypoint string, names ...string) {
		config := fmt.Sprintf("config-%d.json", len(manifest))
		v.Write(dir+"/"+config, fmt.Sprintf(
			`{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": [%q]}, "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"], "Entrypoint": %s}}`,
			runtime.GOARCH, layerID, entrypoint))
		manifest, files = append(manifest, image{Config: config, RepoTags: names, Layers: []string{"layer.tar"}}), append(files, config)
	}
	const registry = "registry.k8s.io/"
	// kubeadm checks for the pause image of its own release.
	add(`["busybox", "sleep", "inf"]`, ShellImage, registry+"pause:3.9", registry+"pause:3.10.1", registry+"pause:3.10.2")
	add(`["metrics-server"]`, registry+"metrics-server/metrics-server:v0.8.1")
	add(`[]`, registry+"etcd:"+v.etcdTag, registry+"kube-apiserver:"+v.Version, registry+"kube-controller-manager:"+v.Version,
		registry+"kube-scheduler:"+v.Version, registry+"kube-proxy:"+v.Version)
	v.Write(dir+"/manifest.json", string(testpki.Must(json.Marshal(manifest))))
	v.Run(append([]string{"tar", "--create", "--file", v.Share + "/" + imagesFile, "--directory", dir}, files...)...)
}
