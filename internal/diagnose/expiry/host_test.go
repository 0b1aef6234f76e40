package expiry

import (
	"strings"
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestHealthyHosts(t *testing.T) {
	for name, c := range map[string]struct {
		tree       tree
		host       Host
		certs, cas string
	}{
		"stacked": {
			stackedHost(), Host{Stacked, kubelet.Kubeadm},
			"admin.conf apiserver apiserver-etcd-client apiserver-kubelet-client controller-manager.conf " +
				"etcd-healthcheck-client etcd-peer etcd-server front-proxy-client kubelet.conf scheduler.conf",
			"ca etcd-ca front-proxy-ca",
		},
		"external etcd": {
			apiServerHost(), Host{ExternalEtcd, kubelet.Kubeadm},
			"admin.conf apiserver apiserver-kubelet-client controller-manager.conf front-proxy-client kubelet.conf scheduler.conf",
			"ca front-proxy-ca",
		},
		"etcd only, with a kubelet of its own": {
			etcdHost().with(tree{kubeletConfig: configHeader}), Host{EtcdOnly, kubelet.Kubeadm},
			"apiserver-etcd-client etcd-healthcheck-client etcd-peer etcd-server", "etcd-ca",
		},
		"kubeadm worker": {kubeadmWorker(), Host{Worker, kubelet.Kubeadm}, "kubelet-client kubelet-serving kubelet.conf", "ca"},
		"worker with copied files": {
			kubeadmWorker().with(tree{etc + "admin.conf": embedding(issue(rootCA, year))}, etcdHost().without(pki+"etcd/server", pki+"etcd/peer")),
			Host{Worker, kubelet.Kubeadm},
			"admin.conf apiserver-etcd-client etcd-healthcheck-client kubelet-client kubelet-serving kubelet.conf", "ca etcd-ca",
		},
		"nodeadm worker": {nodeadmWorker(), Host{Worker, kubelet.Nodeadm}, "kubelet-serving", "ca"},
		"kOps worker":    {kopsWorker(), Host{Worker, kubelet.Kops}, "kube-proxy.conf kubelet-client kubelet-serving", "ca"},
		"kOps worker, without its flags": {
			kopsWorker().without("/etc/"), Host{Worker, kubelet.Kops}, "kube-proxy.conf kubelet-client kubelet-serving", "ca",
		},
		"kOps API server": {
			kopsAPIServer(), Host{ExternalEtcd, kubelet.Kops},
			"apiserver apiserver-etcd-client apiserver-kubelet-client front-proxy-client kube-proxy.conf kubelet-client kubelet-serving",
			"ca etcd-ca front-proxy-ca",
		},
		"kOps control plane": {
			kopsControlPlane(), Host{Stacked, kubelet.Kops},
			"apiserver apiserver-etcd-client apiserver-kubelet-client controller-manager.conf front-proxy-client " +
				"kops-controller/kops-controller kube-proxy.conf kube-scheduler/server kubelet-client kubelet-serving " +
				"master-vol-1/etcd-peer master-vol-1/etcd-server scheduler.conf",
			"ca etcd-ca etcd-manager-main/etcd-clients-ca etcd-manager-main/etcd-manager-ca etcd-manager-main/etcd-peers-ca " +
				"front-proxy-ca kube-controller-manager/ca",
		},
		"only a CA": {tree{pki + "etcd/ca.crt": pemOf(etcdsCA)}, Host{Unrecognised, kubelet.Unknown}, "", "etcd-ca"},
	} {
		t.Run(name, func(t *testing.T) {
			r := c.tree.check(t)
			if r.Host != c.host || names(r.Certificates) != c.certs || names(r.CertificateAuthorities) != c.cas || len(r.Warnings) > 0 {
				t.Errorf("got %v\n%s\n%s\n%q", r.Host, names(r.Certificates), names(r.CertificateAuthorities), r.Warnings)
			}
			wantProblems(t, r, "")
		})
	}
}

func TestLosingAnyOneFile(t *testing.T) {
	for _, c := range []struct {
		tree     tree
		optional []string
	}{
		{stackedHost(), nil},
		{apiServerHost(), nil},
		{etcdHost(), []string{"apiserver-etcd-client"}},
		{nodeadmWorker(), nil},
		{kopsWorker(), []string{"kube-proxy.conf"}},
		{kopsControlPlane(), []string{"kube-proxy.conf", "kops-controller/kops-controller", "kube-scheduler/server", "kube-controller-manager/ca"}},
	} {
		healthy := c.tree.check(t)
		for _, row := range healthy.rows() {
			t.Run(string(healthy.Host.Layout)+" "+string(healthy.Host.Kind)+" "+row.Name, func(t *testing.T) {
				r := c.tree.without(row.Path).check(t)
				want := row.Name + "=MISSING"
				for _, name := range c.optional {
					if name == row.Name {
						want = ""
					}
				}
				wantProblems(t, r, want)
				if r.Host != healthy.Host {
					t.Errorf("the host became %v", r.Host)
				}
			})
		}
	}
}

func TestWhatAHostMustHave(t *testing.T) {
	apiServerPod := func(flags ...string) tree { return tree{manifestDir + "/kube-apiserver.yaml": podOf(flags...)} }
	moved := tree{}
	for name, content := range stackedHost() {
		moved[strings.Replace(name, pki, "/opt/pki/", 1)] = content
	}
	storeMode := tree{kubeletConfig: configHeader + "serverTLSBootstrap: true\n"}
	fileMode := tree{kubeletConfig: configHeader + "tlsCertFile: /opt/tls.crt\ntlsPrivateKeyFile: /opt/tls.key\n"}
	for name, c := range map[string]struct {
		tree tree
		want string
	}{
		"etcd's manifest outlives its folder": {
			stackedHost().without(pki + "etcd/").with(tree{manifestDir + "/etcd.yaml": podOf("--name=a")}),
			"etcd-healthcheck-client=MISSING etcd-peer=MISSING etcd-server=MISSING etcd-ca=MISSING",
		},
		"flags require an external etcd's files": {
			apiServerHost().with(apiServerPod("--etcd-cafile="+pki+"etcd/ca.crt", "--etcd-certfile="+pki+"apiserver-etcd-client.crt")),
			"apiserver-etcd-client=MISSING etcd-ca=MISSING",
		},
		"flags lead through a mount": {
			apiServerHost().with(apiServerPod("--etcd-certfile", "/certs/client.pem"), tree{"/opt/etcd/client.pem": issue(etcdsCA, -day)}),
			"apiserver-etcd-client=EXPIRED",
		},
		"a file that is not the host's": {apiServerHost().with(apiServerPod("--oidc-ca-file=/scratch/ca.crt")), ""},
		"the bundle that verifies kubelets": {
			apiServerHost().with(apiServerPod("--kubelet-certificate-authority=/opt/bundle.crt")), "/opt/bundle.crt=MISSING",
		},
		"another certificatesDir":       {moved.with(apiServerPod("--tls-cert-file=/opt/pki/apiserver.crt")), ""},
		"a key without its certificate": {apiServerHost().with(tree{pki + "apiserver-etcd-client.key": keyStub}), "apiserver-etcd-client=MISSING"},
		"backups are left alone":        {stackedHost().with(tree{etc + "tmp/apiserver.crt": issue(rootCA, -day), pki + "apiserver.crt.old": ""}), ""},
		"a stranger in pki":             {stackedHost().with(tree{pki + "webhook/tls.crt": issue(rootCA, -day)}), "webhook/tls=EXPIRED"},
		"a stranger kubeconfig":         {stackedHost().with(tree{etc + "ci.conf": embedding(issue(rootCA, day)), etc + "cloud.conf": "[Global]\n"}), "ci.conf=EXPIRING"},

		"worker without its CA":         {kubeadmWorker().without(pki), "ca=MISSING"},
		"worker without its kubeconfig": {kubeadmWorker().without(etc + "kubelet.conf"), "kubelet.conf=MISSING"},
		"worker that trusts another file": {
			kubeadmWorker().without(pki).with(tree{
				kubeletConfig: configHeader + "authentication: {x509: {clientCAFile: /opt/ca.pem}}\n", "/opt/ca.pem": pemOf(rootCA),
			}), "",
		},
		"a dangling client link":      {kubeadmWorker().without(store + "kubelet-client-2021"), "kubelet-client=MISSING kubelet.conf=MISSING"},
		"an old embedded certificate": {kubeadmWorker().with(tree{etc + "kubelet.conf": embedding(issue(rootCA, -day))}), "kubelet.conf=EXPIRED"},
		"no self-signed pair yet":     {kubeadmWorker().without(store + "kubelet."), ""},
		"half a self-signed pair":     {kubeadmWorker().without(store + "kubelet.crt"), "kubelet-serving=MISSING"},
		"an expired self-signed pair": {kubeadmWorker().with(tree{store + "kubelet.crt": kubeletsOwn(-day)}), "kubelet-serving=EXPIRED"},
		"an empty store":              {kubeadmWorker().with(storeMode), "kubelet-serving=MISSING"},
		"a replaced self-signed pair": {
			kubeadmWorker().with(storeMode, tree{store + "kubelet.crt": kubeletsOwn(-day), store + servingEntry: issue(rootCA, year)}),
			"kubelet.crt=UNUSED",
		},
		"no tlsCertFile": {kubeadmWorker().with(fileMode), "kubelet-serving=MISSING"},
		"a tlsCertFile":  {kubeadmWorker().with(fileMode, tree{"/opt/tls.crt": issue(rootCA, day)}), "kubelet-serving=EXPIRING kubelet.crt=UNUSED"},

		"an earlier etcd cluster": {
			kopsControlPlane().with(tree{"/mnt/master-vol-1/pki/old/peers/me.crt": issue(etcdsCA, -day)}), "master-vol-1/old/etcd-peer=UNUSED",
		},
		"an older kOps": {
			kopsWorker().with(tree{
				manifestDir + "/kube-apiserver.manifest": podOf("--tls-cert-file=/srv/kubernetes/server.cert"), srv + "server.cert": issue(rootCA, -day),
			}), "apiserver=EXPIRED",
		},
	} {
		t.Run(name, func(t *testing.T) { wantProblems(t, c.tree.check(t), c.want) })
	}
}

func TestSelfSignedKubelet(t *testing.T) {
	for name, cert := range map[string]string{
		"by the kubelet": kubeletsOwn(year),
		"by openssl req": pemOf(testpki.CA("node")),
	} {
		r := kubeadmWorker().with(tree{store + "kubelet.crt": cert}).check(t)
		if row := rowOf(t, r, kubeletServing); !row.SelfSigned || row.CAName != "" || row.ExternallyManaged || names(r.CertificateAuthorities) != "ca" {
			t.Errorf("%s: %+v, with the CAs %s", name, row, names(r.CertificateAuthorities))
		}
		if row := rowOf(t, r, kubeletClient); row.SelfSigned || row.CAName != clusterCA {
			t.Errorf("%s: %+v", name, row)
		}
	}
}

func TestBrokenConfigurationIsAWarning(t *testing.T) {
	r := stackedHost().with(kubeadmWorker(), tree{kubeletConfig: "{", manifestDir + "/etcd.yaml": "\tspec"}).check(t)
	wantProblems(t, r, "")
	if len(r.Warnings) != 2 || !strings.Contains(r.Warnings[0], kubeletConfig) || !strings.Contains(r.Warnings[1], "etcd.yaml") {
		t.Errorf("warnings = %q", r.Warnings)
	}
	if row := rowOf(t, r, kubeletServing); row.Path != store+"kubelet.crt" {
		t.Errorf("the kubelet serves %s", row.Path)
	}
}
