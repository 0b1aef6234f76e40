package cluster

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeletca/kubelet-ca/server/internal/loop"
)

// A Follower keeps a store in step with one kind of object.
//
// A reflector alone resumes a broken watch from its last version. After a restore of etcd that version lies in the future or on
// another course, and the watch then gives no event and no error. So here a watch is resumed only if it ran its full time,
// or if the API server can repeat its last event. A busy one ends watches early, and a new list would add to its load.
type Follower struct {
	Name  string
	Type  runtime.Object
	Store cache.ReflectorStore
	// List ignores the version that it is given, and reads the present.
	List  cache.ListWithContextFunc
	Watch cache.WatchFuncWithContext
	// Streams says whether a watch may bring the first list. It is a client, or has the method IsWatchListSemanticsUnSupported.
	Streams any
	// Rewound ends the watch, for a restore that broke no connection.
	Rewound *loop.Signal
	// Broken, if set, is called when the store stops being current. It is current again after its next Replace.
	Broken func()
	// Resumed, if set, is called when a watch goes on from its last event. Other kinds of object may still have been lost since that.
	Resumed func()
	// rewound is closed by a restore since the last list. Only the reflector's goroutine uses it.
	rewound <-chan struct{}

	// resumable is set while a watch may go on from the last version that was seen.
	resumable atomic.Bool
	// landmark is set while a watch may go on if it is found again.
	landmark atomic.Pointer[landmark]
}

// onTime is how near to its timeout a watch must end to count as having run its full time.
const onTime = 2 * time.Second

// Run follows the objects until ctx ends.
func (f *Follower) Run(ctx context.Context) {
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: f.list, WatchFuncWithContext: f.watch}, f.Streams)
	// A replica cannot issue until it has listed, so the usual back-off of up to a minute is too long.
	backoff := &wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Cap: 4 * time.Second, Steps: 5, Jitter: 0.5}
	cache.NewReflectorWithOptions(source, f.Type, f.Store, cache.ReflectorOptions{Name: f.Name, Backoff: backoff}).RunWithContext(ctx)
}

func (f *Follower) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	f.rewound = f.Rewound.Wait()
	list, err := f.List(ctx, options)
	f.resumable.Store(err == nil)
	f.landmark.Store(nil)
	return list, err
}

func (f *Follower) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	due := time.Now()
	if options.TimeoutSeconds != nil {
		due = due.Add(time.Duration(*options.TimeoutSeconds) * time.Second)
	}
	events, seen, err := f.open(ctx, options)
	if err != nil {
		f.broke()
		return nil, err
	}
	rewound := f.rewound
	out := make(chan watch.Event)
	proxy := watch.NewProxyWatcher(out)
	go func() {
		defer close(out)
		defer events.Stop()
		switch closed := relay(events, out, &seen, proxy.StopChan(), rewound); {
		case closed && time.Until(due).Abs() < onTime:
			f.resumable.Store(true)
		case closed:
			f.landmark.Store(seen.last)
		}
	}()
	return &reported{Interface: proxy, follower: f}, nil
}

// open starts a watch, unless that might miss a restore.
func (f *Follower) open(ctx context.Context, options metav1.ListOptions) (watch.Interface, trail, error) {
	resumable := f.resumable.Swap(false)
	last := f.landmark.Swap(nil)
	broken := apierrors.NewResourceExpired("the watch was broken, and the cluster may have gone back in time since")
	switch {
	case options.SendInitialEvents != nil:
		options.ResourceVersion = ""
		f.rewound = f.Rewound.Wait()
	case isClosed(f.rewound), !resumable && last == nil:
		return nil, trail{}, broken
	case !resumable:
		options.ResourceVersion = last.after
		events, err := f.Watch(ctx, options)
		if err != nil {
			return nil, trail{}, err
		}
		if !last.comesNext(ctx, events) {
			events.Stop()
			return nil, trail{}, broken
		}
		if f.Resumed != nil {
			f.Resumed()
		}
		return events, trail{version: last.version, last: last}, nil
	}
	events, err := f.Watch(ctx, options)
	return events, trail{version: options.ResourceVersion}, err
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// relay passes events on, and reports whether their source ended them.
func relay(events watch.Interface, out chan<- watch.Event, seen *trail, stopped, rewound <-chan struct{}) (closed bool) {
	for {
		select {
		case event, open := <-events.ResultChan():
			if !open {
				return true
			}
			seen.add(event)
			select {
			case out <- event:
			case <-stopped:
				return false
			}
		case <-stopped:
			return false
		case <-rewound:
			return false
		}
	}
}

// A reported watch tells its follower when the reflector gives it up for good.
type reported struct {
	watch.Interface
	follower *Follower
}

func (r *reported) Stop() {
	r.Interface.Stop()
	if !r.follower.resumable.Load() && r.follower.landmark.Load() == nil {
		r.follower.broke()
	}
}

func (f *Follower) broke() {
	if f.Broken != nil {
		f.Broken()
	}
}
