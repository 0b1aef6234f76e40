package expiry

import (
	"bytes"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/test/released"
)

func TestReleasedJSON(t *testing.T) {
	released.Keep(t, "check-expiration-json", released.JSON[Report]("check-expiration"),
		released.Values[Status](t, "status"), released.Values[Kind](t, "host.kind"), released.Values[kubelet.Image](t, "host.layout"))
}

func TestReleasedMetrics(t *testing.T) {
	var text bytes.Buffer
	expect.OK(t, (&Report{Certificates: []Row{{Name: "any", ExpirationDate: new(time.Now())}}}).WritePrometheus(&text))
	released.Keep(t, "check-expiration-metrics", released.Metrics(t, prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		parser := expfmt.NewTextParser(model.UTF8Validation)
		families, err := parser.TextToMetricFamilies(&text)
		return slices.Collect(maps.Values(families)), err
	})))
}
