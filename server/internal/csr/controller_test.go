package csr

import (
	"testing"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// The queue holds only names, and a request can change while it waits there.
func TestARequestThatWasDeniedWhileItWasQueuedIsNotTakenUp(t *testing.T) {
	c := &Controller{
		Client: fake.NewSimpleClientset(), notes: map[types.UID]*note{}, queue: workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]()),
		Policy: &policy.Policy{}, Now: func() time.Time {
			t.Fatal("the controller began to answer the request")
			return time.Time{}
		},
	}
	defer c.queue.ShutDown()
	expect.OK(t, c.watch())
	expect.OK(t, c.informer.GetStore().Add(&certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "denied"},
		Spec:       certsv1.CertificateSigningRequestSpec{SignerName: certsv1.KubeletServingSignerName, Username: "system:node:a", Groups: []string{policy.NodeGroup}},
		Status:     certsv1.CertificateSigningRequestStatus{Conditions: []certsv1.CertificateSigningRequestCondition{{Type: certsv1.CertificateDenied}}},
	}))
	for _, name := range []string{"denied", "deleted"} {
		c.queue.Add(name)
		c.next(t.Context())
	}
}
