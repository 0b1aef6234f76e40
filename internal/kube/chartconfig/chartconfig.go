// Package chartconfig reads the server's config where the chart keeps it.
package chartconfig

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/yamldoc"
)

// Read decodes the keys that config has, and returns their ConfigMap. That is nil if the servers are not the chart's.
func Read(ctx context.Context, client kubernetes.Interface, namespace string, config any) (*corev1.ConfigMap, error) {
	stored, err := client.CoreV1().ConfigMaps(namespace).Get(ctx, serverconfig.ChartConfigName, metav1.GetOptions{})
	if err != nil {
		return nil, kube.UnlessGone(err)
	}
	return stored, yamldoc.Decode([]byte(stored.Data[serverconfig.ChartConfigKey]), config)
}
