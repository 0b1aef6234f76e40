package csr

import (
	"context"

	certsv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
)

// pageSize is under 1 MB of requests.
const pageSize = 250

// A watcher is the store of a reflector. It hands each request to the controller, and keeps none.
type watcher struct{ *Controller }

// IsWatchListSemanticsUnSupported keeps the reflector from streaming the list, which it would hold whole.
func (watcher) IsWatchListSemanticsUnSupported() bool { return true }

// run follows the requests of every signer in one watch, so that those for client certificates come in order with the rest.
func (w watcher) run(ctx context.Context) {
	follower := &cluster.Follower{
		Name: "certificatesigningrequests", Type: &certsv1.CertificateSigningRequest{}, Store: w, Streams: w, Rewound: w.Rewound,
		List: w.list, Watch: w.Client.CertificatesV1().CertificateSigningRequests().Watch,
	}
	follower.Run(ctx)
}

// list takes in one page at a time, and tells the reflector only where to watch from.
func (w watcher) list(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	w.waiting.beginList()
	options := metav1.ListOptions{Limit: pageSize}
	total := 0
	tooOld := 0
	for {
		page, err := w.Client.CertificatesV1().CertificateSigningRequests().List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			if request, ours := w.see(&page.Items[i]); ours && w.waiting.listed(request, w.Now()) {
				tooOld++
			}
		}
		total += len(page.Items)
		options.Continue = page.Continue
		if page.Continue == "" {
			backlog := w.waiting.endList()
			w.Log.Info("listed the requests", "requests", total, "requestersWaiting", len(backlog), "passedOverAsOld", tooOld)
			w.setBacklog(backlog)
			return &certsv1.CertificateSigningRequestList{ListMeta: metav1.ListMeta{ResourceVersion: page.ResourceVersion}}, nil
		}
	}
}

// see shows any request to the witness, and reports whether it is one for the controller.
func (w watcher) see(object any) (_ *certsv1.CertificateSigningRequest, ours bool) {
	request, ok := object.(*certsv1.CertificateSigningRequest)
	if ok {
		w.Witness.see(request)
	}
	if ok && w.Keyless {
		w.unsigned.see(request)
	}
	if ok && w.Mode != serverconfig.Observe {
		w.Takeovers.see(request)
	}
	return request, ok && w.concerns(request)
}

// Add implements cache.ReflectorStore.
func (w watcher) Add(object any) error {
	if request, ours := w.see(object); ours && w.waiting.created(request, w.Now()) {
		w.queue.Add(laneOf(request))
	}
	return nil
}

// Update implements cache.ReflectorStore.
func (w watcher) Update(object any) error {
	if request, ours := w.see(object); ours && w.waiting.changed(request) {
		w.queue.Add(laneOf(request))
	}
	return nil
}

// Delete implements cache.ReflectorStore.
func (w watcher) Delete(object any) error {
	if request, ok := object.(*certsv1.CertificateSigningRequest); ok {
		w.waiting.remove(request)
		w.unsigned.forget(request.Name)
	}
	return nil
}

// Replace implements cache.ReflectorStore. list has done the work.
func (w watcher) Replace([]any, string) error {
	w.listed.Store(true)
	return nil
}

// Resync implements cache.ReflectorStore.
func (watcher) Resync() error { return nil }
