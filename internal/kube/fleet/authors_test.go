package fleet_test

import (
	"errors"
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	k8stesting "k8s.io/client-go/testing"

	"github.com/kubeletca/kubelet-ca/internal/config/serverconfig"
	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/kubesim"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
)

func clusterOf(t *testing.T, objects ...runtime.Object) kubesim.API {
	api := kubesim.New(&serverconfig.Environment{})
	for _, object := range append(objects, kubesim.ControlPlane("cp"), kubesim.Worker("worker")) {
		expect.OK(t, api.Tracker().Add(object))
	}
	return api
}

func TestAMirrorPodCountsOnlyOnAControlPlaneNode(t *testing.T) {
	for _, component := range []fleet.Component{fleet.APIServer, fleet.ControllerManager, fleet.MetricsServer} {
		name := string(component)
		api := clusterOf(t, kubesim.Mirror("cp", name), kubesim.Mirror("worker", name), kubesim.Mirror("deleted", name))
		programs := testpki.Must(fleet.FindPrograms(t.Context(), api, api.Dynamic, component))
		expect.Equal(t, fmt.Sprint(programs), "[kube-system/"+name+"-cp]")

		api.PrependReactor("list", "nodes", func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("etcd is down") })
		_, err := fleet.FindPrograms(t.Context(), api, api.Dynamic, component)
		expect.Error(t, err, "etcd is down")
	}
}

func TestAWorkersStatusSaysNothingOfTheControlPlane(t *testing.T) {
	for node, believed := range map[string]bool{"cp": true, "worker": false} {
		pod := kubesim.Mirror(node, "kube-apiserver")
		pod.Annotations = nil
		pod.Status.HostIP = "192.0.2.31"
		program := testpki.Must(fleet.FindPrograms(t.Context(), clusterOf(t, pod), nil, fleet.APIServer))[0]
		expect.Equal(t, !program.Started().IsZero(), believed)
		// Doctor sends the operator's credentials there.
		expect.Equal(t, program.Pod.Status.HostIP != "", believed)
	}
}

func TestAMirrorPodIsNoServer(t *testing.T) {
	server := kubesim.Mirror("cp", "kubelet-ca")
	server.Annotations = nil
	pods := testpki.Must(kube.ServerPods(t.Context(), clusterOf(t, server, kubesim.Mirror("worker", "kubelet-ca")), "kube-system"))
	expect.Equal(t, len(pods), 1)
	expect.Equal(t, pods[0].Name, server.Name)
}
