package csr

import (
	"crypto/x509"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	certsv1 "k8s.io/api/certificates/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
)

const (
	// abandonedAfter is four times as long as a kubelet waits before it asks anew. It is also how long
	// Kubernetes keeps an answered request, which until then shows that the older ones are abandoned.
	abandonedAfter = time.Hour
	// maxOpen bounds the lane of a virtual kubelet, which may serve several nodes and so wait for several requests.
	maxOpen = 256
)

// waiting has the requests that someone still waits for, by requester. Nothing is kept of
// any other request, so a backlog costs no memory. The zero value is ready to use.
type waiting struct {
	mu    sync.Mutex
	lanes map[string]*lane
	// lists counts the times that all requests were listed, and order has the requesters of the last list.
	lists int
	order []string
}

// A lane is one requester's requests. The queue gives it to one worker at a time, so its flood delays nobody else.
type lane struct {
	open []*entry
	// newest is its latest request in the list of that number, whatever became of the request.
	newest stamp
	list   int
}

// An entry is one open request. waiting.mu guards all but its note.
type entry struct {
	// request is replaced, and never changed.
	request *certsv1.CertificateSigningRequest
	made    stamp
	// since is when its requester began to wait, which may be with a request that this one replaced.
	since time.Time
	// entered and due are by the monotonic clock.
	entered, due time.Time
	list         int
	// unconfirmed is set from the list that found it until a list ends, since a later page may show it to be abandoned.
	unconfirmed bool
	note
}

// A note is what this term remembers of an open request. Only its lane's worker uses it.
type note struct {
	firstSeen time.Time
	failures  int
	// answered guards against the watch, which lags behind our own writes.
	answered bool
	// recorded is set once its approval is in the audit log.
	recorded bool
	// told is the last outcome that was logged or made an Event.
	told string
	// signed is the chain that was signed for it, which may not have been written yet.
	signed []*x509.Certificate
}

// laneOf tells apart the virtual kubelets that share an account by their Pods.
func laneOf(request *certsv1.CertificateSigningRequest) string {
	return strings.Join(append([]string{request.Spec.Username}, request.Spec.Extra["authentication.kubernetes.io/pod-uid"]...), " ")
}

func (w *waiting) laneFor(key string) *lane {
	if w.lanes == nil {
		w.lanes = map[string]*lane{}
	}
	if w.lanes[key] == nil {
		w.lanes[key] = &lane{}
	}
	return w.lanes[key]
}

func (l *lane) enter(request *certsv1.CertificateSigningRequest, now time.Time) *entry {
	e := &entry{request: slim(request), made: stampOf(request), since: request.CreationTimestamp.Time, entered: time.Now(), note: note{firstSeen: now}}
	l.open = append(slices.Delete(l.open, 0, max(0, len(l.open)+1-maxOpen)), e)
	return e
}

// refresh returns the entry of a request that was waited for, and still is.
func (l *lane) refresh(request *certsv1.CertificateSigningRequest) *entry {
	i := slices.IndexFunc(l.open, func(e *entry) bool { return e.request.Name == request.Name && e.request.UID == request.UID })
	if i < 0 {
		return nil
	}
	if !kube.Open(request) {
		l.open = slices.Delete(l.open, i, i+1)
		return nil
	}
	l.open[i].request, l.open[i].due = slim(request), time.Time{}
	return l.open[i]
}

// created takes a request that the watch saw made. The watch is in true order, so whatever
// its date, it is the only one that a kubelet waits for.
func (w *waiting) created(request *certsv1.CertificateSigningRequest, now time.Time) (needed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := laneOf(request)
	defer w.tidy(key)
	l := w.laneFor(key)
	var replaced []*entry
	if apiRequestOf(request).ByNode() {
		replaced, l.open = l.open, nil
	}
	if !kube.Open(request) {
		return false
	}
	e := l.enter(request, now)
	for _, earlier := range replaced {
		if earlier.since.Before(e.since) {
			e.since = earlier.since
		}
	}
	return true
}

// changed takes the latest state of a request, and reports whether it needs an answer.
func (w *waiting) changed(request *certsv1.CertificateSigningRequest) (needed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := laneOf(request)
	defer w.tidy(key)
	return w.laneFor(key).refresh(request) != nil
}

// listed takes one request of a list, which is in the order of their names. It reports whether that was passed over for its age.
func (w *waiting) listed(request *certsv1.CertificateSigningRequest, now time.Time) (tooOld bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := laneOf(request)
	made := stampOf(request)
	byNode := apiRequestOf(request).ByNode()
	l := w.laneFor(key)
	if l.list != w.lists {
		l.list = w.lists
		l.newest = made
		w.order = append(w.order, key)
	} else if made.created > l.newest.created || made.after(l.newest) {
		l.newest = made
	}
	e := l.refresh(request)
	if e == nil && kube.Open(request) {
		if tooOld = byNode && !request.CreationTimestamp.IsZero() && now.Sub(request.CreationTimestamp.Time) > abandonedAfter; !tooOld {
			e = l.enter(request, now)
			e.unconfirmed = true
		}
	}
	if e != nil {
		e.made, e.list = made, w.lists
	}
	if byNode {
		l.open = slices.DeleteFunc(l.open, func(e *entry) bool { return made.after(e.made) || l.newest.after(e.made) })
	}
	return tooOld
}

func (w *waiting) tidy(key string) {
	if len(w.lanes[key].open) == 0 {
		delete(w.lanes, key)
	}
}

// slim leaves out who wrote which field. The API server keeps that through an update that has none.
func slim(request *certsv1.CertificateSigningRequest) *certsv1.CertificateSigningRequest {
	own := *request // not a pointer into a page of the list, which would keep all of that
	own.ManagedFields = nil
	return &own
}

func (w *waiting) remove(request *certsv1.CertificateSigningRequest) {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := laneOf(request)
	l := w.laneFor(key)
	l.open = slices.DeleteFunc(l.open, func(e *entry) bool { return e.request.Name == request.Name })
	w.tidy(key)
}

func (w *waiting) beginList() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lists, w.order = w.lists+1, nil
}

// endList forgets what the list lacked, and returns the requesters that wait, the one with the newest request first.
func (w *waiting) endList() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.lanes, func(_ string, l *lane) bool {
		l.open = slices.DeleteFunc(l.open, func(e *entry) bool { return e.list != w.lists })
		for _, e := range l.open {
			e.unconfirmed = false
		}
		return len(l.open) == 0
	})
	backlog := slices.DeleteFunc(w.order, func(key string) bool { return w.lanes[key] == nil })
	w.order = nil
	slices.SortStableFunc(backlog, func(a, b string) int { return w.lanes[b].newest.compare(w.lanes[a].newest) })
	return backlog
}

// A task is an entry, and its request as it was when a worker took it.
type task struct {
	*entry
	taken *certsv1.CertificateSigningRequest
}

// take returns those of a requester's requests that are due.
func (w *waiting) take(key string) (tasks []task) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l := w.lanes[key]; l != nil {
		for _, e := range l.open {
			if !e.unconfirmed && !time.Now().Before(e.due) {
				tasks = append(tasks, task{e, e.request})
			}
		}
	}
	return tasks
}

// postpone leaves a request due if it has changed since it was taken.
func (w *waiting) postpone(t task, until time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if t.request == t.taken {
		t.due = until
	}
}

// nextDue returns when a requester's first request is due, if it has any.
func (w *waiting) nextDue(key string) (due time.Time, found bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l := w.lanes[key]; l != nil {
		for _, e := range l.open {
			if !e.unconfirmed && (!found || e.due.Before(due)) {
				due, found = e.due, true
			}
		}
	}
	return due, found
}

// sweep drops the requests that a node must have given up on by now. Their lanes go when Kubernetes deletes them.
func (w *waiting) sweep() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.lanes {
		l.open = slices.DeleteFunc(l.open, func(e *entry) bool { return time.Since(e.entered) > abandonedAfter && apiRequestOf(e.request).ByNode() })
	}
}

// count returns how many requests wait, and the longest that a requester has.
func (w *waiting) count(now time.Time, awaited func(*certsv1.CertificateSigningRequest) bool) (pending int, longest time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.lanes {
		for _, e := range l.open {
			if awaited(e.request) {
				pending++
				longest = max(longest, now.Sub(e.since))
			}
		}
	}
	return pending, longest
}
