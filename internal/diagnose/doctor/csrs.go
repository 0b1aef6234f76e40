package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/kube/replica"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/policy/names"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// stuckAfter is when a request that nobody has said anything of counts as stuck.
const stuckAfter = time.Minute

// requestsTo returns the requests to some signers, the oldest first.
func (e *exam) requestsTo(ctx context.Context, signers ...string) (requests []certsv1.CertificateSigningRequest, _ error) {
	for _, signer := range signers {
		list, err := e.Client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{FieldSelector: "spec.signerName=" + signer})
		if err != nil {
			return nil, fmt.Errorf("listing CSRs: %w", err)
		}
		requests = append(requests, list.Items...)
	}
	slices.SortFunc(requests, func(a, b certsv1.CertificateSigningRequest) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	return requests, nil
}

// csrTrouble groups requests that wait for one reason.
type csrTrouble struct {
	severity result
	why, fix string
}

func (e *exam) checkCSRs(ctx context.Context, c *check) error {
	requests, err := e.requestsTo(ctx, certsv1.KubeletServingSignerName, eksSigner)
	if err != nil {
		return err
	}
	told := map[types.UID]string{}
	// Without Events the reasons are vaguer, and no more.
	if events, err := e.Client.CoreV1().Events(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{FieldSelector: "source=" + kube.EventSource}); err == nil {
		for i := range events.Items {
			told[events.Items[i].InvolvedObject.UID] = events.Items[i].Reason + ": " + events.Items[i].Message
		}
	}
	// A node waits only for its newest request, and not for one that is older than what it serves.
	waited := map[string]*certsv1.CertificateSigningRequest{}
	for i := range requests {
		request := &requests[i]
		switch user := request.Spec.Username; {
		case strings.HasPrefix(user, serviceAccounts) && len(request.Status.Certificate) == 0 && e.superseded(request, requests):
		case !strings.HasPrefix(user, policy.NodePrefix), request.Spec.SignerName == eksSigner:
			waited[request.Name] = request
		// A refused kubelet soon asks again. Until that request has an answer, the refusal stands.
		case waited[user] != nil && isRefused(waited[user], told) && kube.Open(request) && !isRefused(request, told):
		default:
			waited[user] = request
		}
	}
	known := map[string]bool{}
	for _, r := range e.reports {
		user := policy.NodePrefix + r.Name
		known[user] = true
		if request := waited[user]; request != nil && r.Verdict == probe.OK && names.IssuedAt(r.chain[0]).After(request.CreationTimestamp.Time) {
			delete(waited, user)
		}
	}
	troubles, nodes := map[csrTrouble][]string{}, map[csrTrouble][]string{}
	for _, key := range slices.Sorted(maps.Keys(waited)) {
		if trouble, ok := e.troubleOf(waited[key], told[waited[key].UID]); ok {
			if len(known) > 0 && !known[key] {
				trouble.severity = warn // no Node depends on it
			}
			troubles[trouble] = append(troubles[trouble], waited[key].Name+" ("+waited[key].Spec.Username+")")
			nodes[trouble] = append(nodes[trouble], strings.TrimPrefix(waited[key].Spec.Username, policy.NodePrefix))
			if e.asksEKS(waited[key]) {
				nodes[trouble] = append(nodes[trouble], e.virtualNodesOf(waited[key])...)
			}
		}
	}
	if len(troubles) == 0 {
		c.summarize("no kubelet-serving request is stuck or refused")
	}
	sorted := slices.SortedFunc(maps.Keys(troubles), func(a, b csrTrouble) int {
		return cmp.Or(cmp.Compare(a.severity, b.severity), cmp.Compare(a.why, b.why))
	})
	for _, trouble := range sorted[:min(len(sorted), 10)] {
		c.add(trouble.severity, trouble.fix, "%s: %s", text.List(troubles[trouble], 3), trouble.why).
			is(requestWaits).about(nodes[trouble]...).follows(nodeRefused, noServer)
	}
	if len(sorted) > 10 {
		c.summarize("the first 10 of %d causes", len(sorted))
	}
	return nil
}

// isRefused reports whether a request was denied or failed, or waits for a reason that an Event has told.
func isRefused(request *certsv1.CertificateSigningRequest, told map[types.UID]string) bool {
	_, denied := kube.Condition(request, certsv1.CertificateDenied)
	_, failed := kube.Condition(request, certsv1.CertificateFailed)
	return denied || failed || (kube.Open(request) && told[request.UID] != "")
}

func (e *exam) troubleOf(request *certsv1.CertificateSigningRequest, told string) (csrTrouble, bool) {
	if e.asksEKS(request) {
		return e.troubleWithEKS(request)
	}
	retry := "mend that cause; the kubelet asks again within a minute"
	if strings.HasPrefix(request.Spec.Username, serviceAccounts) {
		retry = "mend that cause, and restart the virtual kubelet's Pod"
	}
	for _, kind := range []certsv1.RequestConditionType{certsv1.CertificateDenied, certsv1.CertificateFailed} {
		if condition, ok := kube.Condition(request, kind); ok {
			return csrTrouble{fail, strings.ToLower(string(kind)) + ", " + condition.Reason + ": " + condition.Message, retry}, true
		}
	}
	// A request that cannot be parsed names no node.
	parsed, _ := policy.ParseRequest(request.Spec.Request)
	forMachine := slices.ContainsFunc(e.nodes, func(n fleet.Node) bool { return n.Machine && n.Name == parsed.NodeName() })
	switch user := request.Spec.Username; {
	case !kube.Open(request):
		return csrTrouble{}, false
	case forMachine && user != policy.NodePrefix+parsed.NodeName():
		return csrTrouble{
			fail, "it is for the node " + parsed.NodeName() + ", but " + user + " filed it",
			"have that kubelet log in as " + policy.NodePrefix + parsed.NodeName() + "; with IAM authentication, correct its role's mapping",
		}, true
	case told != "" && !e.eks:
		// Any node may write an Event, under any source's name.
		return csrTrouble{fail, "waiting, and an Event says " + told, "confirm that cause with `kubelet-ca nodes describe`, and mend it; the server keeps trying"}, true
	case !strings.HasPrefix(request.Spec.Username, policy.NodePrefix):
		return csrTrouble{warn, "left alone, since the requester is no node", e.unlessEKS("if it is a virtual kubelet, list it in csr.virtualKubelets", useEKSSigner(eitherSetting))}, true
	case e.installed() && e.replicas[0].CSRMode == string(serverconfig.Observe):
		return csrTrouble{fail, "waiting, since csr.mode is observe", "set csr.mode to enforce"}, true
	case e.now.Sub(request.CreationTimestamp.Time) < stuckAfter:
		return csrTrouble{}, false
	case e.eks:
		return csrTrouble{fail, "EKS has not answered it", eksNodeFix}, true
	case kube.Approved(request) && replica.AnyKeyless(e.replicas):
		return csrTrouble{fail, "approved, but nothing signs it", signerOnFix}, true
	case e.installed():
		return csrTrouble{fail, "unanswered for over a minute", "see the leader's log: kubectl -n " + e.Namespace + " get lease kubelet-ca-leader"}, true
	case kube.Approved(request):
		return csrTrouble{fail, "approved, but nothing signs it", "install kubelet-ca (docs/install-kubeadm.md)"}, true
	}
	return csrTrouble{fail, "waiting, since nothing approves it", "install kubelet-ca (docs/install-kubeadm.md)"}, true
}
