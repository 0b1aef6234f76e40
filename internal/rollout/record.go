package rollout

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
)

const (
	recordName, recordKey = "kubelet-ca-enabled", "record.json"
	recordVersion         = 1
)

// A record is what enable has changed, so that disable leaves what the operator had set. It is stored before the change is made.
type record struct {
	Version int `json:"formatVersion"`
	// Switched has each component of the control plane that enable switched, with the hosts on which the operator had done that already.
	Switched map[fleet.Component][]string `json:"switched"`
	// FlagOnHosts is set while hosts may have store mode from a flag, in a file that their operator owns.
	FlagOnHosts bool `json:"flagOnHosts,omitempty"`

	stored bool
}

// switched reports whether enable, and not the operator, gave a program its setting.
func (r *record) switched(p fleet.Program) bool {
	operators, ours := r.Switched[p.Component]
	return ours && !slices.Contains(operators, p.Pod.Spec.NodeName)
}

func (r *Rollout) readRecord(ctx context.Context) (*record, error) {
	object, err := r.Client.CoreV1().ConfigMaps(r.Namespace).Get(ctx, recordName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return r.inferRecord(ctx)
	}
	if err != nil {
		return nil, err
	}
	read := &record{stored: true}
	err = json.Unmarshal([]byte(object.Data[recordKey]), read)
	if err != nil || read.Version != recordVersion || read.Switched == nil {
		return nil, fmt.Errorf("the ConfigMap %s/%s is damaged, or is from a later release", r.Namespace, recordName)
	}
	return read, nil
}

// inferRecord reads the traces of an enable that kept no record. That one gave kubelets a flag,
// and the API server still names it as the writer of kubeadm-config unless someone has written that since.
func (r *Rollout) inferRecord(ctx context.Context) (*record, error) {
	marked, err := r.storeSettingIsOurs(ctx)
	if err != nil {
		return nil, err
	}
	inferred := &record{Version: recordVersion, Switched: map[fleet.Component][]string{}, FlagOnHosts: marked}
	stored, err := r.clusterConfig(ctx)
	if err != nil || stored == nil || !owner.WeManage(stored.ConfigMap) {
		return inferred, err
	}
	for _, component := range []fleet.Component{fleet.APIServer, fleet.ControllerManager} {
		if isSwitchedIn(stored, component) {
			inferred.Switched[component] = []string{}
		}
	}
	return inferred, nil
}

// claim notes that enable is about to switch a component, unless kubeadm's config shows that the operator has chosen the same.
func (r *Rollout) claim(ctx context.Context, kept *record, programs []fleet.Program) error {
	component := programs[0].Component
	if _, claimed := kept.Switched[component]; claimed {
		return nil
	}
	stored, err := r.clusterConfig(ctx)
	if err != nil || (stored != nil && isSwitchedIn(stored, component)) {
		return err
	}
	operators := []string{}
	for _, p := range programs {
		if isSwitched(p) {
			operators = append(operators, p.Pod.Spec.NodeName)
		}
	}
	kept.Switched[component] = operators
	return r.storeRecord(ctx, kept)
}

// isSwitched reports whether a program of the control plane is as enable would leave it.
func isSwitched(p fleet.Program) bool {
	if p.Component == fleet.ControllerManager {
		return !p.SignsServing()
	}
	return p.Verifies()
}

func (r *Rollout) storeRecord(ctx context.Context, kept *record) error {
	encoded, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	object := &corev1.ConfigMap{ObjectMeta: kube.Owned(recordName), Data: map[string]string{recordKey: string(encoded)}}
	configMaps := r.Client.CoreV1().ConfigMaps(r.Namespace)
	return r.persist(ctx, r.Timeout, func() error {
		_, err := configMaps.Update(ctx, object, metav1.UpdateOptions{})
		if apierrors.IsNotFound(err) {
			_, err = configMaps.Create(ctx, object, metav1.CreateOptions{})
		}
		return err
	})
}

// planForgetting ends a disable that has left nothing.
func (r *Rollout) planForgetting(plan *Plan) {
	if !plan.record.stored && len(plan.Steps) == 0 {
		return
	}
	plan.add(func(ctx context.Context) error {
		return r.persist(ctx, r.Timeout, func() error {
			return kube.UnlessGone(r.Client.CoreV1().ConfigMaps(r.Namespace).Delete(ctx, recordName, metav1.DeleteOptions{}))
		})
	}, "Delete the ConfigMap %s", recordName)
}
