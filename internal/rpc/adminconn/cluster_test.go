package adminconn_test

import (
	"slices"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/kubeletca/kubelet-ca/internal/rpc/adminconn"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testbed"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func TestASocketIsUsedOnlyForItsOwnCluster(t *testing.T) {
	bed := testbed.New(t).Start()
	of := func(ca testpki.Pair) *rest.Config {
		return &rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: ca.CertPEM()}}
	}
	socket, hostCA := bed.Config.Socket(), bed.Config.CACert
	expect.Equal(t, adminconn.ServesCluster(t.Context(), socket, "absent", of(bed.CA)), true)
	expect.Equal(t, adminconn.ServesCluster(t.Context(), "absent", hostCA, of(bed.CA)), true)
	expect.Equal(t, adminconn.ServesCluster(t.Context(), socket, hostCA, of(testpki.CA("kubernetes"))), false)
	expect.Equal(t, adminconn.ServesCluster(t.Context(), socket, hostCA, &rest.Config{}), false)
}

func TestASharedRootDoesNotMakeTwoClustersOne(t *testing.T) {
	root := testpki.CA("company root")
	fileOf := func(name string) []byte { return slices.Concat(root.SubCA(name).CertPEM(), root.CertPEM()) }
	prod, staging := fileOf("prod"), fileOf("staging")
	hostCA := testpki.Write(t, t.TempDir()+"/ca.crt", prod)
	serves := func(file []byte) bool {
		return adminconn.ServesCluster(t.Context(), "absent", hostCA, &rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: file}})
	}
	expect.Equal(t, serves(prod), true)
	expect.Equal(t, serves(staging), false)
}
