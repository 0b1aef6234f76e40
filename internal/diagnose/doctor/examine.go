package doctor

import (
	"context"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
)

// An exam holds what earlier checks found, for the later ones.
type exam struct {
	*Cluster
	now time.Time

	nodes    []fleet.Node
	nodesErr error
	// replicas is empty where kubelet-ca is not running.
	replicas    []replica.Status
	replicasErr error
	// eks is set on EKS, unless kubelet-ca runs there all the same.
	eks bool
	// published is what every verifier should trust.
	published trust
	// hostsTool is empty if it is not known.
	hostsTool owner.Tool
	hostsErr  error

	apiServers        []fleet.Program
	apiServersErr     error
	metrics           fleet.Metrics
	metricsErr        error
	metricsDeployment *appsv1.Deployment // nil if it is not known

	// How metrics-server would verify, once the flag is dropped.
	metricsServer *fleet.Program // nil if it has no Pod
	trust         trust
	trustErr      error
	route         fleet.Route
	// scraped are the nodes that it dials, in the order of reports.
	scraped []fleet.Node

	reports []NodeReport
	known   knownNodes
	// byIP has a second look at each kubelet on which a verifier fails.
	byIP map[string]NodeReport

	// What was seen of the hops.
	top         top
	logs        passages
	logsInDoubt bool
	prometheus  hopState
}

// Examine runs every check. One that fails to run says so, and the rest go on.
func (c *Cluster) Examine(ctx context.Context) *Report {
	e := &exam{Cluster: c, now: time.Now(), reports: []NodeReport{}, known: c.askServer(ctx, false)}
	e.nodes, e.nodesErr = fleet.List(ctx, c.Client)
	e.replicas, e.replicasErr = replica.Leases{Client: c.Client, Namespace: c.Namespace}.Live(ctx)
	e.eks = !e.installed() && e.onEKS(ctx)
	e.hostsTool, e.hostsErr = owner.OfHosts(ctx, c.Client, e.nodes)
	e.apiServers, e.apiServersErr = fleet.FindPrograms(ctx, c.Client, c.Dynamic, fleet.APIServer)
	e.metrics, e.metricsErr = fleet.FindMetrics(ctx, c.Client, c.Dynamic)
	e.published, e.trustErr = c.bundleOrClusterCA(ctx)
	e.trust = e.published
	e.scraped = e.nodes

	report := &Report{}
	for _, step := range []struct {
		name     string
		advisory bool
		run      func(context.Context, *check) error
	}{
		{"metrics-server", false, e.checkMetricsServer},
		{"kubelets", false, e.checkKubelets},
		{"metrics-api", false, e.checkMetricsAPI},
		{"logs", true, e.checkLogs},
		{"eks", true, e.checkEKS},
		{"ca-expiry", false, e.checkCAExpiry},
		{"ca-issuers", true, e.checkIssuers},
		{"csrs", false, e.checkCSRs},
		{"rival-approvers", false, e.checkRivals},
		{"rival-signer", !replica.AnyKeyless(e.replicas), e.checkSigner},
		{"node-restriction", true, e.checkRestriction},
		{"kubeadm-upgrade", false, e.checkKubeadm},
		{"replicas", false, e.checkReplicas},
		{"aws-access", false, e.checkAWS},
		{"sources", false, e.checkSources},
		{"kube-apiserver", true, e.checkAPIServer},
		{"apiservice", true, e.checkAPIService},
		{"prometheus", true, e.checkPrometheus},
		{"join", true, e.checkJoin},
		{"bootstrap-tokens", true, e.checkTokens},
		{"bans", true, e.checkBans},
	} {
		if step.name == "eks" && !e.eks {
			continue
		}
		outcome := &check{Name: step.name, Result: pass, advisory: step.advisory}
		if err := step.run(ctx, outcome); err != nil {
			outcome.Summary = err.Error()
			if outcome.Result != fail {
				outcome.Result = notRun
			}
			if apierrors.IsForbidden(err) {
				outcome.add(notRun, "ask for the ClusterRole kubelet-ca-viewer, and for the Role kubelet-ca-pod-viewer in that namespace (docs/operations.md)", "you may not read all that this check needs")
			}
		}
		report.Checks = append(report.Checks, outcome)
	}
	report.Answer, report.Nodes = answerOf(report.Checks), e.reports
	report.Hops = e.hops()
	report.Verified = report.Answer == Yes && len(report.openHops()) == 0
	report.nameFirstCause()
	return report
}

func (e *exam) installed() bool { return len(e.replicas) > 0 }

func (e *exam) kops() bool {
	return !e.eks && slices.ContainsFunc(e.nodes, func(n fleet.Node) bool { return n.Kops })
}

// node returns a Node that was listed.
func (e *exam) node(name string) fleet.Node {
	for _, nodes := range [][]fleet.Node{e.scraped, e.nodes} {
		if i := slices.IndexFunc(nodes, func(n fleet.Node) bool { return n.Name == name }); i >= 0 {
			return nodes[i]
		}
	}
	return fleet.Node{Name: name}
}

func (e *exam) scrapedNames() []string {
	names := make([]string, len(e.scraped))
	for i := range e.scraped {
		names[i] = e.scraped[i].Name
	}
	return names
}
