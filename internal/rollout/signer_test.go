package rollout

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestASignerWithACAOfItsOwnIsNotTouched(t *testing.T) {
	manager := managerOn("cp1", clusterCA, clusterKey)
	container := &manager.Spec.Containers[0]
	container.Args = append(container.Args, "--cluster-signing-kubelet-client-cert-file=/other.crt")
	s := newStage(t, kubeadmConfigWith(""), manager)
	plan := testpki.Must(s.enable())
	expect.Equal(t, len(plan.Steps), 0)
	expect.OK(t, expect.Contains(s.shown(plan, 0), "not set up as kubeadm does it"))
}

func TestForKeylessServersTheSignerComesOnOrNothingIsChanged(t *testing.T) {
	plan := func(s *stage) (*Plan, bool) {
		started := testpki.Must(s.startPlan(t.Context()))
		signs, err := s.planSignerForKeyless(t.Context(), started)
		expect.OK(t, err)
		return started, signs
	}
	s := newStage(t, kubeadmConfigWith(""), managerOn("cp1", clusterCA, clusterKey))
	untouched, signs := plan(s)
	expect.Equal(t, signs, true)
	expect.OK(t, expect.Contains(s.shown(untouched, 0), "nothing to do"))

	s.enableAndBecome(closedManagerOn("cp1"))
	reopened, signs := plan(s)
	expect.Equal(t, signs, true)
	expect.OK(t, expect.Contains(s.shown(reopened, 0), "Let kube-controller-manager sign"))

	s = newStage(t, kubeadmConfigWith(""), closedManagerOn("cp1"))
	operators, signs := plan(s)
	expect.Equal(t, signs, false)
	expect.OK(t, expect.Contains(s.shown(operators, 1), "does not sign what the servers approve"))
}
