package csr

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

// filed is a node's request, made so long before noon. Its name is its first version.
func filed(node string, age time.Duration, version int, conditions ...certsv1.RequestConditionType) *certsv1.CertificateSigningRequest {
	request := &certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(version), ResourceVersion: fmt.Sprint(version), CreationTimestamp: metav1.NewTime(noon.Add(-age))},
		Spec:       certsv1.CertificateSigningRequestSpec{Username: policy.NodePrefix + node, Groups: []string{policy.NodeGroup}},
	}
	for _, kind := range conditions {
		request.Status.Conditions = append(request.Status.Conditions, certsv1.CertificateSigningRequestCondition{Type: kind})
	}
	return request
}

func virtual(age time.Duration, version int) *certsv1.CertificateSigningRequest {
	request := filed("", age, version)
	request.Spec.Username = "system:serviceaccount:a:b"
	return request
}

func (w *waiting) relist(requests ...*certsv1.CertificateSigningRequest) (due []string) {
	w.beginList()
	for _, request := range requests {
		w.listed(request, noon)
	}
	for _, requester := range w.endList() {
		due = append(due, w.due(requester)...)
	}
	return due
}

func (w *waiting) due(requester string) (names []string) {
	for _, t := range w.take(requester) {
		names = append(names, t.taken.Name)
	}
	return names
}

func TestOnlyTheRequestThatANodeWaitsForIsAnswered(t *testing.T) {
	type requests = []*certsv1.CertificateSigningRequest
	for name, tc := range map[string]struct {
		requests
		want string
	}{
		"the newest of each, and the newest first": {requests{filed("a", 9*time.Minute, 1), filed("a", 5*time.Minute, 2), filed("b", time.Minute, 3)}, "[3 2]"},
		"made in one second":                       {requests{filed("a", 0, 9), filed("a", 0, 10), filed("a", 0, 8)}, "[10]"},
		"the newest has been answered":             {requests{filed("a", time.Minute, 1), filed("a", 0, 2, certsv1.CertificateDenied)}, "[]"},
		"an older one was approved later":          {requests{filed("a", time.Minute, 9, certsv1.CertificateApproved), filed("a", 0, 2)}, "[2]"},
		"that, in the same second":                 {requests{filed("a", 0, 9, certsv1.CertificateApproved), filed("a", 0, 2)}, "[9 2]"},
		"an older one is dated in the future":      {requests{filed("a", -time.Hour, 1, certsv1.CertificateDenied), filed("a", 0, 2)}, "[2]"},
		"nobody has waited that long":              {requests{filed("a", 2*time.Hour, 1)}, "[]"},
		"a virtual kubelet's":                      {requests{virtual(2*time.Hour, 1), virtual(0, 2)}, "[1 2]"},
	} {
		expect.Equal(t, name+fmt.Sprint(new(waiting).relist(tc.requests...)), name+tc.want)
		slices.Reverse(tc.requests)
		expect.Equal(t, len(new(waiting).relist(tc.requests...)), len(strings.Fields(strings.Trim(tc.want, "[]"))))
	}
}

// The queue holds only requesters, and a request can change while it waits there.
func TestARequestThatEndsWhileItIsQueuedIsNotTakenUp(t *testing.T) {
	const node = policy.NodePrefix + "a"
	for _, end := range []func(*waiting){
		func(w *waiting) { w.changed(filed("a", 0, 1, certsv1.CertificateDenied)) },
		func(w *waiting) { w.remove(filed("a", 0, 1)) },
		func(w *waiting) { w.relist() },
		func(w *waiting) { w.relist(filed("a", time.Minute, 0, certsv1.CertificateDenied)) },
	} {
		w := &waiting{}
		expect.Equal(t, w.created(filed("a", 0, 1), noon), true)
		end(w)
		expect.Equal(t, w.due(node), nil)
	}
}

func TestNoRequestIsTakenUpBeforeItsListEnds(t *testing.T) {
	var w waiting
	abandoned, awaited := filed("a", 2*time.Minute, 1), filed("a", time.Minute, 2)
	w.beginList()
	w.listed(abandoned, noon)
	expect.Equal(t, len(w.take(laneOf(abandoned))), 0)
	_, due := w.nextDue(laneOf(abandoned))
	expect.Equal(t, due, false)

	w.listed(awaited, noon)
	w.endList()
	expect.Equal(t, w.due(laneOf(awaited)), []string{awaited.Name})
}

func TestAFloodLeavesOneRequestAndNothingOnceItIsDeleted(t *testing.T) {
	w := &waiting{}
	for version := range 1000 {
		w.created(filed("a", 0, 1+version), noon)
	}
	pending, _ := w.count(noon, anyone)
	expect.Equal(t, pending, 1)
	w.remove(filed("a", 0, 1000))
	expect.Equal(t, len(w.lanes), 0)
}

func TestAChangeDuringAnAttemptIsNotPostponed(t *testing.T) {
	const node = policy.NodePrefix + "a"
	w := &waiting{}
	w.created(filed("a", 0, 1), noon)
	first := w.take(node)[0]
	w.changed(filed("a", 0, 1, certsv1.CertificateApproved))
	w.postpone(first, time.Now().Add(time.Hour))
	w.postpone(w.take(node)[0], time.Now().Add(time.Hour))
	expect.Equal(t, w.due(node), nil)
}

func TestAVirtualKubeletsFloodIsBounded(t *testing.T) {
	w := &waiting{}
	for version := range 2 * maxOpen {
		w.created(virtual(0, version), noon)
	}
	due := w.due(laneOf(virtual(0, 0)))
	expect.Equal(t, len(due), maxOpen)
	expect.Equal(t, due[0], fmt.Sprint(maxOpen))
}

func TestTheWatchSaysWhichRequestIsNewestWhateverTheClocksDo(t *testing.T) {
	w := &waiting{}
	w.relist(filed("a", -72*time.Hour, 1))
	w.created(filed("a", 0, 2), noon)
	expect.Equal(t, w.changed(filed("a", -72*time.Hour, 1, certsv1.CertificateApproved)), false)
	expect.Equal(t, w.due(policy.NodePrefix+"a"), []string{"2"})
}

// The alert about stuck requests goes by this.
func TestAKubeletThatAsksAgainHasWaitedSinceItsFirstRequest(t *testing.T) {
	w := &waiting{}
	longest := func() time.Duration {
		_, longest := w.count(noon, anyone)
		return longest
	}
	w.created(filed("a", 16*time.Minute, 1), noon)
	w.created(filed("a", time.Minute, 2), noon)
	expect.Equal(t, longest(), 16*time.Minute)
	w.changed(filed("a", time.Minute, 2, certsv1.CertificateDenied))
	w.created(filed("a", time.Second, 3), noon)
	expect.Equal(t, longest(), time.Second)
}

func TestANodeThatStopsAskingIsGivenUpOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &waiting{}
		w.created(filed("a", 0, 1), noon)
		w.created(virtual(0, 2), noon)
		for _, want := range []int{2, 1} {
			time.Sleep(abandonedAfter * 2 / 3)
			w.sweep()
			pending, _ := w.count(noon, anyone)
			expect.Equal(t, pending, want)
		}
	})
}

func anyone(*certsv1.CertificateSigningRequest) bool { return true }
