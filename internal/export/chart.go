package export

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/chartconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube/owner"
)

const chartValuesFile = "kubelet-ca-values.yaml"

type addon struct {
	Service    string `json:"service"`
	Secret     string `json:"secret"`
	APIService string `json:"apiService,omitempty"`
}

// chart is what the servers publish. Helm replaces lists, so each list is whole.
type chart struct {
	// stored is nil if the chart does not run the servers.
	stored     *corev1.ConfigMap
	addons     []addon
	namespaces []string

	// values has the lists that changed.
	values object
	// awaited are the commands that wait for what the servers will publish.
	awaited []string
}

func (e *export) readChart(ctx context.Context) error {
	e.chart.values = object{}
	var config struct {
		Addons []addon
		Bundle struct{ Namespaces []string }
	}
	stored, err := chartconfig.Read(ctx, e.Cluster.Client, e.Cluster.Namespace, &config)
	if err != nil {
		return err
	}
	e.chart.stored = stored
	e.chart.addons = config.Addons
	e.chart.namespaces = config.Bundle.Namespaces
	return nil
}

func (c *chart) await(namespace, object string) {
	c.awaited = append(c.awaited, "kubectl --namespace "+word(namespace)+" wait --for=create --timeout=2m "+word(object))
}

// needBundleIn has the servers publish the bundle in a namespace.
func (e *export) needBundleIn(namespace string) {
	c := &e.chart
	if namespace == e.Cluster.Namespace || slices.Contains(c.namespaces, namespace) {
		return
	}
	c.namespaces = append(c.namespaces, namespace)
	c.values["config"] = nest(c.namespaces, "bundle", "namespaces")
	c.await(namespace, "configmap/"+serverconfig.BundleName)
}

func servesMetrics(a addon) bool { return a.APIService == kube.MetricsAPI }

// needAddon makes an add-on the only one for the metrics API.
func (c *chart) needAddon(wanted addon, namespace string) {
	if slices.Contains(c.addons, wanted) {
		return
	}
	c.addons = slices.DeleteFunc(c.addons, func(a addon) bool {
		return servesMetrics(a) || (a.Service == wanted.Service && a.Secret == wanted.Secret)
	})
	c.addons = append(c.addons, wanted)
	c.values["addons"] = c.addons
	c.await(namespace, "secret/"+wanted.Secret)
}

// leaveMetricsAPI stops the servers writing the metrics API's caBundle.
func (c *chart) leaveMetricsAPI() {
	if slices.ContainsFunc(c.addons, servesMetrics) {
		c.addons = slices.DeleteFunc(c.addons, servesMetrics)
		c.values["addons"] = c.addons
	}
}

func (e *export) addChart() {
	c := &e.chart
	if len(c.values) == 0 {
		return
	}
	e.add(chartValuesFile, "values for the kubelet-ca chart", c.values)
	s := step{
		title: "Set what the servers publish",
		body: []string{"Helm does not run the servers, so add the entries of " + code(chartValuesFile) + " to `addons` and `bundle.namespaces` in their config. " +
			"Let them create and update those Secrets and ConfigMaps and update that APIService, and restart them."},
		back: "Put the old config back.",
	}
	if c.stored != nil && owner.OfObject(c.stored) != "" {
		s = helmStep(s.title, chartValuesFile, c.stored)
	}
	if len(c.awaited) > 0 {
		s.body = append(s.body, "The later steps need what the servers then create, so wait for it:", shell(c.awaited...))
	}
	e.prepare = append(e.prepare, s)
}
