// Package kube is how the server and the admin CLI reach Kubernetes, and name what they keep there.
//
// The folders below read a cluster: its Nodes and verifiers (fleet), the servers (replica), the published
// bundle (bundle), what a kubelet serves (probe), and a Pod's flags and mounts (podspec).
package kube

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeletca/kubelet-ca/internal/config/version"
)

// ManagedByLabel has the value "kubelet-ca" on every object that the server creates.
const ManagedByLabel = "app.kubernetes.io/managed-by"

// Owned returns the metadata of a new object of the server's.
func Owned(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{ManagedByLabel: "kubelet-ca"}}
}

// IsOwned reports whether the server created an object, or was given it.
func IsOwned(meta *metav1.ObjectMeta) bool { return meta.Labels[ManagedByLabel] == "kubelet-ca" }

// Load reads a kubeconfig as kubectl does. Both arguments may be empty.
func Load(kubeconfig, context string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("no cluster is configured in %v; give --kubeconfig", rules.GetLoadingPrecedence())
	}
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return Tune(config), nil
}

// Tune suits config to large clusters. It leaves pacing to the API server's priority and fairness.
func Tune(config *rest.Config) *rest.Config {
	config.UserAgent = "kubelet-ca/" + version.String()
	config.QPS = -1
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	return config
}
