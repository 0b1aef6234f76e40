package values

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/diagnose/doctor"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
)

func (p *Proposal) proposeControlPlane(ctx context.Context, cluster *doctor.Cluster, nodes []fleet.Node) error {
	restriction, _ := cluster.NodeRestriction(ctx) // where nothing tells, doctor says so
	if restriction.Off {
		p.miss(&p.top, "NodeRestriction is off, so any worker could have written what these values come from; %s", doctor.RestrictionFix)
	}
	return errors.Join(p.proposeCA(ctx, cluster, nodes), p.proposeAPIServer(ctx, cluster, nodes))
}

func (p *Proposal) proposeCA(ctx context.Context, cluster *doctor.Cluster, nodes []fleet.Node) error {
	managers, err := fleet.FindPrograms(ctx, cluster.Client, cluster.Dynamic, fleet.ControllerManager)
	if err != nil {
		return err
	}
	switch {
	case !slices.ContainsFunc(nodes, func(n fleet.Node) bool { return n.ControlPlane }):
		p.proposeKeyless(managers, "No Node has the label node-role.kubernetes.io/control-plane",
			comment("docs/security.md says what a worker that hosts one could do."), "onWorkers: true")
		return nil
	case p.keyless:
		p.proposeKeyless(managers, "You gave --no-key")
		return nil
	case slices.ContainsFunc(nodes, func(n fleet.Node) bool { return n.ControlPlane && n.Talos }):
		p.proposeKeyless(managers, "Talos keeps the CA's key from other Pods")
		return nil
	case slices.ContainsFunc(managers, runsAsAnotherUser):
		p.proposeKeyless(managers, "The CA's key is not root's, since kube-controller-manager runs as another user")
		return nil
	}
	onHost := func(part string) (string, error) {
		return fleet.Agreed(managers, "the "+part+" file with which kube-controller-manager signs", func(m fleet.Program) string {
			return m.OriginOf(cmp.Or(m.Flag("cluster-signing-"+part+"-file"), m.Flag("cluster-signing-kubelet-client-"+part+"-file"))).HostPath
		})
	}
	cert, certErr := onHost("cert")
	key, keyErr := onHost("key")
	if err := cmp.Or(certErr, keyErr); err != nil {
		return err
	}
	why := "The CA with which kube-controller-manager signs."
	if len(managers) == 0 {
		defaults := serverconfig.Default()
		cert, key = defaults.CACert, defaults.CAKey
		why = "kubeadm's paths of the cluster CA, since kube-controller-manager has no Pod on a control-plane Node to read them from."
	}
	if cert == "" || key == "" {
		p.proposeKeyless(managers, "kube-controller-manager reads no CA key from its host")
		return nil
	}
	p.top = append(p.top, comment("%s", why), "hostPaths:", "  caCert: "+value(cert), "  caKey: "+value(key))
	return nil
}

func runsAsAnotherUser(program fleet.Program) bool {
	var user *int64
	if pod := program.Pod.Spec.SecurityContext; pod != nil {
		user = pod.RunAsUser
	}
	if container := program.Container().SecurityContext; container != nil {
		user = cmp.Or(container.RunAsUser, user)
	}
	return user != nil && *user != 0
}

// proposeKeyless takes a reason that begins a sentence, and more lines for the key ca.
func (p *Proposal) proposeKeyless(managers []fleet.Program, why string, more ...string) {
	p.keyless = true
	p.top = append(p.top, comment("%s, so the servers only approve, and kube-controller-manager signs (docs/approve-only.md).", why))
	p.top = append(p.top, under("ca", append([]string{"source: none"}, more...))...)
	signsNothing := func(m fleet.Program) bool {
		return m.Unreadable == nil && !m.SignsServing() && m.Flag("cluster-signing-kubelet-client-cert-file") == ""
	}
	if slices.ContainsFunc(managers, signsNothing) {
		p.miss(&p.top, "kube-controller-manager has no CA to sign with, so give it one, or set ca.source to generate or kms (docs/rotation.md)")
	}
}

func (p *Proposal) proposeAPIServer(ctx context.Context, cluster *doctor.Cluster, nodes []fleet.Node) error {
	apiServers, err := fleet.FindPrograms(ctx, cluster.Client, cluster.Dynamic, fleet.APIServer)
	if err != nil {
		return err
	}
	const usualPort = "6443"
	port, portErr := fleet.Agreed(apiServers, "kube-apiserver's --secure-port", func(a fleet.Program) string { return cmp.Or(a.Flag("secure-port"), usualPort) })
	ranges, rangesErr := fleet.Agreed(apiServers, "kube-apiserver's --service-cluster-ip-range", func(a fleet.Program) string { return a.Flag("service-cluster-ip-range") })
	if err := cmp.Or(portErr, rangesErr); err != nil {
		return err
	}
	number, err := strconv.Atoi(port)
	switch {
	case p.keyless: // those servers go through the Service
	case slices.ContainsFunc(apiServers, func(a fleet.Program) bool { return listensElsewhere(a, nodes) }):
		p.top = append(p.top, comment("kube-apiserver does not listen at its Node's address, so the servers reach it through its Service."), "ports:", "  apiServer: 0")
	case err == nil && port != usualPort:
		p.top = append(p.top, comment("kube-apiserver's --secure-port."), "ports:", "  apiServer: "+strconv.Itoa(number))
	}
	for cidr := range strings.SplitSeq(ranges, ",") {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(cidr)); err == nil {
			p.serviceRanges = append(p.serviceRanges, prefix.Masked())
		}
	}
	if len(p.serviceRanges) > 0 {
		p.policy = append(p.policy, comment("kube-apiserver's --service-cluster-ip-range."), "serviceCIDRs: "+value(p.serviceRanges))
	}
	return nil
}

// listensElsewhere reports whether an API server is bound to an address other than the one that a Pod on its host's network is told.
func listensElsewhere(apiServer fleet.Program, nodes []fleet.Node) bool {
	bound, err := netip.ParseAddr(apiServer.Flag("bind-address"))
	if err != nil || bound.IsUnspecified() {
		return false
	}
	return !slices.ContainsFunc(nodes, func(n fleet.Node) bool {
		return n.Name == apiServer.Pod.Spec.NodeName && n.Host(fleet.ByIP()) == bound.String()
	})
}
