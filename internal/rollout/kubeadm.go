package rollout

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/kube/kubeadm"
)

// markName is a ConfigMap that exists if enable put store mode in kubelet-config, so that disable removes only what enable added.
// An annotation would not do, since an upgrade writes kubelet-config afresh.
const markName = "kubelet-ca-added-store-mode"

// clusterConfig returns kubeadm's ClusterConfiguration, or nil if the cluster has none.
func (r *Rollout) clusterConfig(ctx context.Context) (*kubeadm.ClusterConfig, error) {
	config, err := kubeadm.ReadClusterConfig(ctx, r.Client)
	if apierrors.IsNotFound(err) || (err == nil && config.Empty()) {
		return nil, nil //nolint:nilnil // Not every cluster is kubeadm's.
	}
	return config, err
}

// isSwitchedIn reports whether a ClusterConfiguration has the flag that enable gives a component.
func isSwitchedIn(config *kubeadm.ClusterConfig, component fleet.Component) bool {
	name := fleet.CAFlag
	if component == fleet.ControllerManager {
		name = "cluster-signing-kubelet-client-cert-file"
	}
	_, given := config.Flag(component, name)
	return given
}

// A storedEdit is a change to the document in one of kubeadm's ConfigMaps.
type storedEdit struct {
	configMap, key string
	// apply returns the document's new text. Its errors name the ConfigMap.
	apply func(*corev1.ConfigMap) (string, error)
	// ready must pass just before the change is made.
	ready func(context.Context) error
	// what and writes are for the plan.
	what   string
	writes []string
}

// planEdit adds a step if an edit would change anything.
func (r *Rollout) planEdit(ctx context.Context, plan *Plan, edit storedEdit) error {
	stored, err := kubeadm.Get(ctx, r.Client, edit.configMap)
	if apierrors.IsNotFound(err) || (err == nil && stored.Data[edit.key] == "") {
		plan.note("There is no ConfigMap %s, so make the same change wherever new hosts get their settings", edit.configMap)
		return nil
	}
	if err != nil {
		return err
	}
	edited, err := edit.apply(stored)
	switch {
	case err != nil:
		plan.leave("%v", err)
	case edited != stored.Data[edit.key]:
		plan.add(func(ctx context.Context) error { return r.makeEdit(ctx, edit) }, "%s in the ConfigMap %s, for new hosts and for upgrades", edit.what, edit.configMap)
		plan.writes(edit.writes...)
	}
	return nil
}

// makeEdit reads the ConfigMap again, since it may have changed after the plan was made.
func (r *Rollout) makeEdit(ctx context.Context, edit storedEdit) error {
	if err := edit.ready(ctx); err != nil {
		return err
	}
	return r.persist(ctx, r.Timeout, func() error {
		stored, err := kubeadm.Get(ctx, r.Client, edit.configMap)
		if err != nil {
			return err
		}
		if stored.Data[edit.key] == "" {
			return final{fmt.Errorf("the ConfigMap %s no longer has %s", edit.configMap, edit.key)}
		}
		stored.Data[edit.key], err = edit.apply(stored)
		if err != nil {
			return final{err}
		}
		_, err = r.Client.CoreV1().ConfigMaps(stored.Namespace).Update(ctx, stored, metav1.UpdateOptions{})
		return err
	})
}

// storeSettingIsOurs reports whether enable put store mode in kubelet-config.
func (r *Rollout) storeSettingIsOurs(ctx context.Context) (bool, error) {
	_, err := r.Client.CoreV1().ConfigMaps(r.Namespace).Get(ctx, markName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

func (r *Rollout) planStoreSetting(ctx context.Context, plan *Plan, on bool) error {
	ours, err := r.storeSettingIsOurs(ctx)
	if err != nil {
		return err
	}
	marks := r.Client.CoreV1().ConfigMaps(r.Namespace)
	mark := func(ctx context.Context) error {
		return r.persist(ctx, r.Timeout, func() error {
			if _, err := marks.Create(ctx, &corev1.ConfigMap{ObjectMeta: kube.Owned(markName)}, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
				return err
			}
			return nil
		})
	}
	edit := storedEdit{
		configMap: kubeadm.KubeletConfigMap,
		key:       kubeadm.KubeletKey,
		apply:     func(stored *corev1.ConfigMap) (string, error) { return withStoreMode(stored, on, ours) },
		ready:     func(context.Context) error { return nil },
		what:      "Remove serverTLSBootstrap",
	}
	if on {
		edit.ready = mark
		edit.what = "Set serverTLSBootstrap"
		edit.writes = []string{"serverTLSBootstrap: true", "the empty ConfigMap " + r.Namespace + "/" + markName + ", which tells disable that this setting is kubelet-ca's"}
	}
	err = r.planEdit(ctx, plan, edit)
	if !on && ours {
		plan.add(func(ctx context.Context) error {
			return r.persist(ctx, r.Timeout, func() error { return kube.UnlessGone(marks.Delete(ctx, markName, metav1.DeleteOptions{})) })
		}, "Delete the ConfigMap %s", markName)
	}
	return err
}

// withStoreMode returns the kubelets' config with store mode on or off. ours is whether enable turned it on.
func withStoreMode(stored *corev1.ConfigMap, on, ours bool) (string, error) {
	config, err := kubeadm.KubeletConfigIn(stored)
	switch {
	case err != nil:
		return "", err
	case config.StoreMode() == on:
	case on && config.HasCertFile():
	case !on && !ours:
		return "", fmt.Errorf("the ConfigMap %s: kubelet-ca did not set its serverTLSBootstrap, so remove that by hand", stored.Name)
	default:
		config.SetStoreMode(on)
	}
	return config.Text()
}
