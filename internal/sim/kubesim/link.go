package kubesim

import (
	"errors"
	"strconv"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
)

// A Link is one server's way to an API that several share.
type Link struct {
	*fake.Clientset
	mu sync.Mutex
	// mended is nil while the link works.
	mended chan struct{}
}

// Link has the server of env reach the API through a link of its own.
func (a API) Link(env *serverconfig.Environment) *Link {
	l := &Link{Clientset: &fake.Clientset{}}
	l.AddReactor("*", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
		if l.whenMended() != nil {
			return true, nil, errors.New("connection refused")
		}
		object, err := a.Invokes(action, nil)
		return true, object, err
	})
	l.AddWatchReactor("*", func(action k8stesting.Action) (bool, watch.Interface, error) {
		events, err := a.InvokesWatch(action)
		if err != nil {
			return true, nil, err
		}
		return true, l.stalling(events), nil
	})
	env.Kubernetes = l.Clientset
	env.Dynamic = a.Dynamic
	return l
}

// Cut fails every call and stalls every watch, until the function that it returns is called.
func (l *Link) Cut() (mend func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mended = make(chan struct{})
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		close(l.mended)
		l.mended = nil
	}
}

func (l *Link) whenMended() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mended
}

// stalling keeps the events that come while the link is cut, since the stand-in's own watch has little room.
func (l *Link) stalling(events watch.Interface) watch.Interface {
	out := make(chan watch.Event)
	proxy := watch.NewProxyWatcher(out)
	go func() {
		defer events.Stop()
		var queue []watch.Event
		for {
			var send chan<- watch.Event
			var next watch.Event
			mended := l.whenMended()
			if mended == nil && len(queue) > 0 {
				send = out
				next = queue[0]
			}
			select {
			case event := <-events.ResultChan():
				queue = append(queue, event)
			case send <- next:
				queue = queue[1:]
			case <-mended:
			case <-proxy.StopChan():
				return
			}
		}
	}()
	return proxy
}

// CheckVersions has the API version its Leases and Secrets and refuse a stale write, as a real API server does.
func (a API) CheckVersions() {
	var mu sync.Mutex
	var last int
	store := k8stesting.ObjectReaction(a.Tracker())
	react := func(action k8stesting.Action) (bool, runtime.Object, error) {
		mu.Lock()
		defer mu.Unlock()
		var name, version string
		switch action := action.(type) {
		case k8stesting.DeleteActionImpl:
			if wanted := action.DeleteOptions.Preconditions; wanted != nil && wanted.ResourceVersion != nil {
				name = action.Name
				version = *wanted.ResourceVersion
			}
		case interface{ GetObject() runtime.Object }:
			if written, ok := action.GetObject().(metav1.Object); ok {
				name = written.GetName()
				version = written.GetResourceVersion()
				last++
				written.SetResourceVersion(strconv.Itoa(last))
			}
		}
		stored, _ := a.Tracker().Get(action.GetResource(), action.GetNamespace(), name) // the store reports one that is missing
		if object, found := stored.(metav1.Object); found && version != "" && object.GetResourceVersion() != version {
			return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), name, errors.New("it has changed"))
		}
		return store(action)
	}
	a.PrependReactor("*", "leases", react)
	a.PrependReactor("*", "secrets", react)
}
