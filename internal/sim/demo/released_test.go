package demo

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/test/released"
)

func TestReleasedJSON(t *testing.T) {
	released.Keep(t, "demo-json", released.JSON[report]("demo"))
}
