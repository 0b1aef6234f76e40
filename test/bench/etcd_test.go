//go:build e2e

package bench

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"io"
	"iter"
	"net/http"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

const nodesPrefix, requestsPrefix = "/registry/minions/", "/registry/certificatesigningrequests/"

// An operation is one of etcd's, as its JSON gateway takes it.
type operation struct {
	Put    *keys `json:"requestPut,omitempty"`
	Delete *keys `json:"requestDeleteRange,omitempty"`
}

type keys struct {
	Key   []byte `json:"key"`
	End   []byte `json:"range_end,omitempty"`
	Value []byte `json:"value,omitempty"`
}

func (t *table) transact(operations ...operation) {
	body := testpki.Must(json.Marshal(map[string][]operation{"success": operations}))
	response, err := http.DefaultClient.Do(testpki.Must(http.NewRequestWithContext(t.Ctx(), http.MethodPost, "http://127.0.0.1:2379/v3/kv/txn", bytes.NewReader(body))))
	t.Must(err)
	answer := testpki.Must(io.ReadAll(response.Body))
	t.Must(response.Body.Close())
	t.Must(expect.True(response.StatusCode == http.StatusOK, "etcd to agree, not "+string(answer)))
}

// refill replaces the cluster's Nodes, holds and requests with objects, which may be nil. It writes
// them to etcd while the API server is stopped, which takes seconds and not minutes, and lets them be old.
func (t *table) refill(objects iter.Seq[runtime.Object]) {
	const leases = "/registry/leases/kube-system/kubelet-ca-"
	t.api.APIServer.Kill()
	for _, prefix := range []string{nodesPrefix, requestsPrefix, leases + "hold-", leases + "join-", leases + "node-"} {
		t.transact(operation{Delete: &keys{Key: []byte(prefix), End: []byte(prefix + "\xff")}})
	}
	var batch []operation
	codec := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), schema.GroupVersions{corev1.SchemeGroupVersion, certsv1.SchemeGroupVersion})
	if objects != nil {
		for object := range objects {
			meta, prefix := object.(metav1.Object), requestsPrefix
			if _, isNode := object.(*corev1.Node); isNode {
				prefix = nodesPrefix
			}
			meta.SetUID(types.UID(rand.Text()))
			if batch = append(batch, operation{Put: &keys{Key: []byte(prefix + meta.GetName()), Value: testpki.Must(runtime.Encode(codec, object))}}); len(batch) == 100 {
				t.transact(batch...)
				batch = nil
			}
		}
	}
	t.transact(batch...)
	t.api.StartControlPlane()
}
