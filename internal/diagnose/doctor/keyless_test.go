package doctor

import (
	"slices"
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestWithKeylessServersNoSignerOrAnotherApproverIsAFailure(t *testing.T) {
	approved := func(reason string, age time.Duration, certificate string) *certsv1.CertificateSigningRequest {
		request := requestOf("r", age, certsv1.CertificateSigningRequestCondition{
			Type: certsv1.CertificateApproved, Reason: reason, LastUpdateTime: metav1.NewTime(time.Now().Add(-age)),
		})
		request.Status.Certificate = []byte(certificate)
		return request
	}
	tenants := approved("Rival", time.Minute, "signed")
	tenants.Spec.Username = "system:serviceaccount:shop:web"
	for what, tc := range map[string]struct {
		object runtime.Object
		check  string
		want   result
		says   string
	}{
		"a signer":                     {kubesim.Mirror("cp", "kube-controller-manager", "--cluster-signing-cert-file=/ca.crt"), "rival-signer", pass, "is set to sign"},
		"no signer":                    {kubesim.Mirror("cp", "kube-controller-manager"), "rival-signer", fail, "does not sign what they approve"},
		"a hidden signer that is idle": {approved(kube.ApprovedReason, 2*time.Minute, ""), "csrs", fail, "approved, but nothing signs it"},
		"another approver":             {approved("Rival", time.Minute, "signed"), "rival-approvers", fail, "someone else approved"},
		"a tenant's request":           {tenants, "rival-approvers", fail, "someone else approved"},
		"the approver before":          {approved("Rival", 30*time.Minute, "signed"), "rival-approvers", warn, "someone else approved"},
	} {
		t.Run(what, func(t *testing.T) {
			s := newScene()
			s.leaves["worker"] = s.clusterCA.Leaf(forLoopback, testpki.Valid(-time.Hour, 24*time.Hour))
			s.server.Keyless = true
			s.server.Started = time.Now().Add(-10 * time.Minute)
			s.objects = append(s.objects, tc.object)
			report := s.cluster(t).Examine(t.Context())
			said := printed(t, report)
			expect.OK(t, expect.Contains(said, tc.says))
			found := report.Checks[slices.IndexFunc(report.Checks, func(c *check) bool { return c.Name == tc.check })]
			if found.Result != tc.want || (report.Answer == Yes) == (tc.want == fail) {
				t.Errorf("want %s to be %v:\n%s", tc.check, tc.want, said)
			}
		})
	}
}
