package agent

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/test/released"
)

func TestReleasedJSON(t *testing.T) {
	released.Keep(t, "agent-json", released.JSON[status]("status"), released.JSON[state](stateFile),
		released.Values[defect](t, "status .problem"), released.Values[serving](t, "status .kubelet.serving"))
}

func TestReleasedMetrics(t *testing.T) {
	released.Keep(t, "agent-metrics", released.Metrics(t, newMetrics().registry))
}
