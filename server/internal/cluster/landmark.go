package cluster

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// repeatTime is how long an API server gets to repeat an event. One that has gone back in time sends nothing.
const repeatTime = 2 * time.Second

// A landmark is a watch's last event. A cluster that has it in the same place has not lost anything that the watch saw.
type landmark struct {
	// after is the version that the watch had reached before it.
	after   string
	version string
	uid     types.UID
}

// comesNext takes the first event of a watch from l.after, and reports whether that is the landmark.
func (l *landmark) comesNext(ctx context.Context, events watch.Interface) bool {
	ctx, cancel := context.WithTimeout(ctx, repeatTime)
	defer cancel()
	select {
	case event := <-events.ResultChan():
		object, ok := event.Object.(metav1.Object)
		return ok && object.GetResourceVersion() == l.version && object.GetUID() == l.uid
	case <-ctx.Done():
		return false
	}
}

// A trail is how far a watch has come.
type trail struct {
	// version is empty while a watch brings the first list, whose objects are in no order.
	version string
	last    *landmark
}

func (t *trail) add(event watch.Event) {
	object, ok := event.Object.(metav1.Object)
	switch {
	case !ok: // an error
		t.last = nil
	case event.Type == watch.Bookmark:
		t.version = object.GetResourceVersion()
	case t.version != "":
		t.last = &landmark{after: t.version, version: object.GetResourceVersion(), uid: object.GetUID()}
		t.version = t.last.version
	}
}
