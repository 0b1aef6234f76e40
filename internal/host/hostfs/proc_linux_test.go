package hostfs

import (
	"os"
	"strings"
	"testing"
)

func TestZeroRootReadsProc(t *testing.T) {
	if data, err := Root("").ReadFile("/proc/self/cmdline"); err != nil || !strings.HasPrefix(string(data), os.Args[0]) {
		t.Errorf("ReadFile = %q, %v", data, err)
	}
}
