//go:build e2e

// Package kubeadm_test compares check-expiration with kubeadm and openssl, on files that kubeadm wrote.
package kubeadm_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const (
	ecdsa        = "encryptionAlgorithm: ECDSA-P256\n"
	externalEtcd = `etcd:
  external:
    endpoints: ["https://192.0.2.20:2379"]
    caFile: /etc/kubernetes/pki/etcd/ca.crt
    certFile: /etc/kubernetes/pki/apiserver-etcd-client.crt
    keyFile: /etc/kubernetes/pki/apiserver-etcd-client.key
`
)

func controlPlane(t *testing.T, config string) host {
	h := newHost(t, config)
	h.phases("certs all", "kubeconfig all")
	return h
}

func etcdHost(t *testing.T) host {
	h := newHost(t, ecdsa)
	h.phases("certs etcd-ca", "certs etcd-server", "certs etcd-peer", "certs etcd-healthcheck-client", "certs apiserver-etcd-client")
	return h
}

func TestStacked(t *testing.T) {
	t.Parallel()
	h := controlPlane(t, "")
	h.compare("stacked-control-plane", 15, "")
	h.phases("control-plane all", "etcd local")
	h.compare("stacked-control-plane", 15, "")

	// A control plane that joined has none, which kubeadm calls missing.
	h.remove("/etc/kubernetes/super-admin.conf")
	h.compare("stacked-control-plane", 14, "")

	h.remove(pki+"etcd/peer.crt", "/etc/kubernetes/scheduler.conf")
	h.compare("stacked-control-plane", 14, "etcd-peer=MISSING scheduler.conf=MISSING")
}

func TestAnotherCertificatesDir(t *testing.T) {
	t.Parallel()
	h := controlPlane(t, ecdsa+"certificatesDir: /opt/certs\n")
	h.phases("control-plane all", "etcd local")
	h.compare("stacked-control-plane", 15, "")
}

func TestExternalEtcd(t *testing.T) {
	t.Parallel()
	h := controlPlane(t, ecdsa+externalEtcd)
	h.compare("external-etcd-control-plane", 10, "")

	h.phases("control-plane all")
	h.compare("external-etcd-control-plane", 12, "apiserver-etcd-client=MISSING etcd-ca=MISSING")

	etcd := etcdHost(t)
	for _, name := range []string{"etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"} {
		testpki.Write(t, h.path(pki+name), etcd.read(pki+name))
	}
	h.compare("external-etcd-control-plane", 12, "")
}

func TestEtcdOnly(t *testing.T) {
	t.Parallel()
	h := etcdHost(t)
	h.compare("etcd-only", 5, "")
	h.phases("etcd local")
	h.remove(pki + "etcd/ca.key")
	h.compare("etcd-only", 5, "")
}

func TestExternalCA(t *testing.T) {
	t.Parallel()
	h := controlPlane(t, ecdsa)
	h.remove(pki+"ca.key", pki+"front-proxy-ca.key", pki+"etcd/ca.key")
	for _, r := range h.compare("stacked-control-plane", 15, "") {
		if !r.ExternallyManaged {
			t.Errorf("%s is not externally managed", r.Name)
		}
	}
}

func TestExpiring(t *testing.T) {
	t.Parallel()
	h := controlPlane(t, ecdsa)
	testpki.Write(t, h.path("kubeadm.yaml"), baseConfig+ecdsa+"certificateValidityPeriod: 48h\n")
	h.kubeadm("certs renew apiserver")
	h.kubeadm("certs renew admin.conf")
	h.compare("stacked-control-plane", 15, "admin.conf=EXPIRING apiserver=EXPIRING")
}

// compare checks our report against kubeadm's, openssl and promtool, and returns
// its rows. problems lists those that must not be OK, as name=STATUS.
func (h host) compare(kind string, count int, problems string) []row {
	h.t.Helper()
	exit := min(len(problems), 1)
	started := time.Now()
	ours := h.decode(h.checkExpiration("json", exit))
	theirs := h.decode(h.kubeadm("certs check-expiration -o json"))
	slack := time.Since(started) + 2*time.Second

	rows := slices.Concat(ours.Certificates, ours.Authorities)
	var failed []string
	for _, r := range rows {
		if r.Status != "OK" {
			failed = append(failed, r.Name+"="+r.Status)
		}
		if r.Missing {
			continue
		}
		if want := h.opensslDate(r.Path); !r.ExpirationDate.Equal(want) {
			h.t.Errorf("%s expires %v, but openssl says %v", r.Name, r.ExpirationDate, want)
		}
	}
	if ours.Host.Kind != kind || ours.Host.Layout != "kubeadm" || len(rows) != count || strings.Join(failed, " ") != problems {
		h.t.Errorf("got %v with %d rows and the problems %q; want %s, %d and %q", ours.Host, len(rows), failed, kind, count, problems)
	}
	h.compareRows(ours.Certificates, theirs.Certificates, slack)
	h.compareRows(ours.Authorities, theirs.Authorities, slack)
	h.run(h.checkExpiration("prometheus", exit), "promtool", "check", "metrics")
	return rows
}

// compareRows lets us omit only what kubeadm calls missing, since the host need not have it.
func (h host) compareRows(ours, theirs []row, slack time.Duration) {
	h.t.Helper()
	if !slices.ContainsFunc(theirs, func(r row) bool { return !r.Missing }) {
		h.t.Fatal("kubeadm reported nothing to compare with")
	}
	for _, want := range theirs {
		i := slices.IndexFunc(ours, func(r row) bool { return r.Name == want.Name })
		if i < 0 {
			if !want.Missing {
				h.t.Errorf("no row for %s, which kubeadm reports", want.Name)
			}
			continue
		}
		got := ours[i]
		drift := time.Duration(got.ResidualTime-want.ResidualTime) * time.Second
		got.Path, got.Status, got.ResidualTime = "", "", want.ResidualTime
		if got != want || drift.Abs() > slack {
			h.t.Errorf("got %+v, %v off; kubeadm has %+v", got, drift, want)
		}
	}
}
