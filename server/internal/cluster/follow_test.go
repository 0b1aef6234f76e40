package cluster

import (
	"context"
	"crypto/x509"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// A restorable API sends no event, as a real one does for a watch that resumes from a version in its future.
type restorable struct {
	*fake.Clientset
	watch   atomic.Pointer[watch.RaceFreeFakeWatcher]
	version atomic.Int64
	// hidden fails each list of all Nodes.
	hidden atomic.Bool
}

func newRestorable(t *testing.T) (*restorable, *View) {
	api := &restorable{Clientset: fakeAPI(nil, readyNode("before"))}
	api.version.Store(100)
	api.PrependWatchReactor("nodes", func(k8stesting.Action) (bool, watch.Interface, error) {
		api.watch.Store(watch.NewRaceFreeFake())
		return true, api.watch.Load(), nil
	})
	api.PrependReactor("list", "nodes", func(action k8stesting.Action) (bool, runtime.Object, error) {
		if action.(k8stesting.ListAction).GetListRestrictions().Fields.Empty() {
			return api.hidden.Load(), nil, errors.New("timed out")
		}
		return true, &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.FormatInt(api.version.Load(), 10)}}, nil
	})
	v := newView(api.Clientset, cacheFile(t))
	follow(t, v)
	expect.Eventually(t, func() error { return expect.True(api.watch.Load() != nil && v.contact.Load() != nil, "a watch") })
	// A reflector would list again by itself after a watch that was short and had no event.
	api.watch.Load().Add(readyNode("lost"))
	awaitNode(t, v, "lost", true)
	return api, v
}

func awaitNode(t *testing.T, v *View, name string, want bool) {
	t.Helper()
	expect.Eventually(t, func() error {
		_, found := v.Node(name)
		return expect.True(found == want, "the view to be right about "+name)
	})
}

func TestABrokenWatchWhoseLastEventIsLostIsNotResumed(t *testing.T) {
	t.Parallel()
	api, v := newRestorable(t)
	api.hidden.Store(true)
	api.watch.Load().Stop()
	expect.Eventually(t, func() error { return expect.True(v.InContact() != nil, "the view to say that it is not current") })
	api.hidden.Store(false)
	awaitNode(t, v, "lost", false)
	expect.Eventually(t, v.InContact)
	expect.Equal(t, v.Listings(), 2)
}

func TestAClusterThatGoesBackUnderAnOpenWatchIsListedAgain(t *testing.T) {
	t.Parallel()
	api, v := newRestorable(t)
	api.version.Store(99)
	awaitNode(t, v, "lost", false)
}

func TestAWatchThatRanItsTimeIsResumed(t *testing.T) {
	events := watch.NewRaceFreeFake()
	f := &Follower{Watch: func(context.Context, metav1.ListOptions) (watch.Interface, error) { return events, nil }}
	f.resumable.Store(true)
	relayed := testpki.Must(f.watch(t.Context(), metav1.ListOptions{TimeoutSeconds: new(int64(1))}))
	events.Stop()
	<-relayed.ResultChan()
	_, err := f.watch(t.Context(), metav1.ListOptions{})
	expect.OK(t, err)
}

func TestAWatchThatEndedEarlyGoesOnOnlyIfItsLastEventIsRepeated(t *testing.T) {
	node := func(uid types.UID, version string) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{UID: uid, ResourceVersion: version}}
	}
	for what, tc := range map[string]struct {
		repeated        *corev1.Node
		rewound, goesOn bool
	}{
		"the same event":                  {repeated: node("b", "12"), goesOn: true},
		"the same event, after a restore": {repeated: node("b", "12"), rewound: true},
		"another object at that version":  {repeated: node("other", "12")},
		"that object at another version":  {repeated: node("b", "13")},
	} {
		t.Run(what, func(t *testing.T) {
			first, second := watch.NewRaceFreeFake(), watch.NewRaceFreeFake()
			from := map[string]watch.Interface{"10": first, "11": second}
			var broken, resumed bool
			f := &Follower{
				Watch: func(_ context.Context, o metav1.ListOptions) (watch.Interface, error) {
					return from[o.ResourceVersion], nil
				},
				Broken: func() { broken = true }, Resumed: func() { resumed = true }, Rewound: &loop.Signal{},
				List: func(context.Context, metav1.ListOptions) (runtime.Object, error) { return &corev1.NodeList{}, nil },
			}
			testpki.Must(f.list(t.Context(), metav1.ListOptions{}))
			relayed := testpki.Must(f.watch(t.Context(), metav1.ListOptions{ResourceVersion: "10", TimeoutSeconds: new(int64(300))}))
			first.Add(node("a", "11"))
			first.Add(node("b", "12"))
			first.Stop()
			for range 3 { // both events, and the end
				<-relayed.ResultChan()
			}
			relayed.Stop()

			if tc.rewound {
				f.Rewound.Fire()
			}
			next := node("c", "14")
			second.Add(tc.repeated)
			second.Add(next)
			relayed, err := f.watch(t.Context(), metav1.ListOptions{ResourceVersion: "12"})
			expect.Equal(t, broken, !tc.goesOn)
			expect.Equal(t, resumed, tc.goesOn)
			if !tc.goesOn {
				expect.Error(t, err, "gone back in time")
				return
			}
			expect.OK(t, err)
			defer relayed.Stop()
			expect.Equal(t, (<-relayed.ResultChan()).Object, runtime.Object(next))
		})
	}
}

func TestTheObjectsOfAFirstListAreNoLandmarks(t *testing.T) {
	var seen trail
	at := func(kind watch.EventType, version string) {
		seen.add(watch.Event{Type: kind, Object: &corev1.Node{ObjectMeta: metav1.ObjectMeta{ResourceVersion: version}}})
	}
	at(watch.Added, "7")
	at(watch.Added, "3")
	at(watch.Bookmark, "9")
	expect.Equal(t, seen.last, nil)
	at(watch.Modified, "12")
	expect.Equal(t, *seen.last, landmark{after: "9", version: "12"})
}

func TestCallsOnLeasesQueueInTheServerAndNeverHoldUpItsElection(t *testing.T) {
	var open atomic.Int32
	release := make(chan struct{})
	api := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, leaderLease) {
			open.Add(1)
			<-release
		}
	}))
	defer api.Close()
	defer close(release)
	r := testpki.Must(newRoute(&rest.Config{Host: api.URL}, new(atomic.Pointer[x509.Certificate])))
	get := func(ctx context.Context, lease string) error {
		url := api.URL + "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/" + lease
		response, err := r.RoundTrip(testpki.Must(http.NewRequestWithContext(ctx, http.MethodGet, url, http.NoBody)))
		if err != nil {
			return err
		}
		return response.Body.Close()
	}
	for range leaseCalls {
		go func() { _ = get(t.Context(), "a-hold") }() // it ends with the test
	}
	expect.Eventually(t, func() error { return expect.True(open.Load() == leaseCalls, "the calls to be under way") })
	expect.OK(t, get(t.Context(), leaderLease))
	brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	expect.Error(t, get(brief, "one-more"), "deadline")
	expect.Equal(t, open.Load(), leaseCalls)
}
