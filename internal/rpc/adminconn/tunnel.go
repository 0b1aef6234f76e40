package adminconn

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/resolver"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"

	"github.com/kubeletca/kubelet-ca/internal/kube"
)

// routeTimeout is how long a caller with no route to the servers waits to find that out.
const routeTimeout = time.Second

func anyAnswers(ctx context.Context, addresses []resolver.Address) bool {
	ctx, cancel := context.WithTimeout(ctx, routeTimeout)
	defer cancel()
	answers := make(chan bool, len(addresses))
	for _, address := range addresses {
		go func() {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address.Addr)
			answers <- err == nil && conn.Close() == nil
		}()
	}
	for range addresses {
		if <-answers {
			return true
		}
	}
	return false
}

// A tunnel reaches the chart's Pods as `kubectl port-forward` does. TLS runs inside it, so the API server is not trusted with more.
type tunnel struct {
	config    *rest.Config
	client    kubernetes.Interface
	namespace string
	// replica, if set, is the only one that will do. The chart names each after its Node or its Pod.
	replica string
}

// options have a call wait for the tunnel, which breaks whenever the kubelet or the API server on its way restarts.
func (t tunnel) options() []grpc.DialOption {
	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = 200*time.Millisecond, 2*time.Second
	return []grpc.DialOption{
		grpc.WithContextDialer(t.dial), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 10 * time.Second}),
	}
}

func (t tunnel) opens(ctx context.Context) bool {
	conn, err := t.dial(ctx, "")
	return err == nil && conn.Close() == nil
}

// dial looks for the Pods each time, since a long command can outlast them.
func (t tunnel) dial(ctx context.Context, _ string) (net.Conn, error) {
	pods, err := kube.ServerPods(ctx, t.client, t.namespace)
	for i := range pods {
		for _, status := range pods[i].Status.ContainerStatuses {
			if status.State.Running == nil || pods[i].DeletionTimestamp != nil || !slices.Contains([]string{"", pods[i].Spec.NodeName, pods[i].Name}, t.replica) {
				continue
			}
			conn, failure := t.forward(&pods[i])
			if failure == nil {
				return conn, nil
			}
			err = failure
		}
	}
	return nil, errors.Join(errors.New("no server's Pod can be reached through the API server"), err)
}

func (t tunnel) forward(pod *corev1.Pod) (net.Conn, error) {
	url := t.client.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("portforward").URL()
	transport, upgrader, err := spdy.RoundTripperFor(t.config)
	if err != nil {
		return nil, err
	}
	// Some proxies pass only WebSockets, and Kubernetes 1.30 takes only SPDY.
	overWebSocket, err := portforward.NewSPDYOverWebsocketDialer(url, t.config)
	if err != nil {
		return nil, err
	}
	plain := spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, url)
	session, _, err := portforward.NewFallbackDialer(overWebSocket, plain, func(error) bool { return true }).Dial(portforward.PortForwardProtocolV1Name)
	if err != nil {
		return nil, err
	}
	headers := http.Header{}
	headers.Set(corev1.PortHeader, grpcPort(pod))
	headers.Set(corev1.PortForwardRequestIDHeader, "0")
	// The kubelet waits for both streams.
	var stream io.ReadWriter
	for _, kind := range []string{corev1.StreamTypeError, corev1.StreamTypeData} {
		headers.Set(corev1.StreamType, kind)
		if stream, err = session.CreateStream(headers); err != nil {
			return nil, errors.Join(err, session.Close())
		}
	}
	near, far := net.Pipe()
	relay := func(to io.Writer, from io.Reader) {
		_, _ = io.Copy(to, from) // gRPC sees the end, whatever caused it
		_, _ = far.Close(), session.Close()
	}
	go relay(stream, far)
	go relay(far, stream)
	return near, nil
}

func grpcPort(pod *corev1.Pod) string {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == "grpc" {
				return strconv.Itoa(int(port.ContainerPort))
			}
		}
	}
	return ""
}
