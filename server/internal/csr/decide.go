package csr

import (
	"context"
	"net/netip"
	"slices"
	"time"

	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/refusal"
	"github.com/kubeletca/kubelet-ca/server/internal/audit"
	"github.com/kubeletca/kubelet-ca/server/internal/cluster"
)

func apiRequestOf(request *certsv1.CertificateSigningRequest) *policy.APIRequest {
	asked := &policy.APIRequest{Username: request.Spec.Username, Groups: request.Spec.Groups, CSR: request.Spec.Request}
	for _, usage := range request.Spec.Usages {
		asked.Usages = append(asked.Usages, string(usage))
	}
	if seconds := request.Spec.ExpirationSeconds; seconds != nil {
		asked.Lifetime = time.Duration(*seconds) * time.Second
	}
	return asked
}

// decide gathers what policy needs. It asks the inventory afresh each time.
func (c *Controller) decide(ctx context.Context, request *certsv1.CertificateSigningRequest, record *audit.Record) (policy.Grant, error) {
	_, facts, err := c.Pipeline.Facts(ctx)
	if err != nil {
		return policy.Grant{}, err
	}
	if virtual, ok := c.Policy.VirtualKubeletFor(request.Spec.Username); ok {
		return c.decideVirtual(ctx, virtual, request, facts, record)
	}
	checked, err := policy.CheckNodeRequest(apiRequestOf(request))
	if err != nil {
		return policy.Grant{}, err
	}
	record.Node = checked.NodeName()
	member, err := c.machineOf(ctx, checked.NodeName())
	if err != nil {
		return policy.Grant{}, err
	}
	record.InstanceID = member.ID
	return c.Policy.GrantKubelet(member, checked, facts)
}

func (c *Controller) machineOf(ctx context.Context, name string) (*machine.Machine, error) {
	node, _ := c.Nodes.Node(name)
	return c.Inventory.ByNodeName(ctx, name, node.InstanceID)
}

func (c *Controller) decideVirtual(ctx context.Context, virtual *policy.VirtualKubelet, request *certsv1.CertificateSigningRequest,
	facts *policy.Facts, record *audit.Record,
) (policy.Grant, error) {
	nodes := realNodes{c.Nodes, c.Inventory}
	if err := c.Nodes.InContact(); err != nil {
		return policy.Grant{}, refusal.New(refusal.ClusterUnavailable, "the server cannot see the cluster's Nodes").Because(err)
	}
	checked, err := policy.CheckVirtualRequest(virtual, apiRequestOf(request), nodes)
	if err != nil {
		return policy.Grant{}, err
	}
	record.Node = checked.NodeName()
	live, err := c.livePod(ctx, virtual, request.Spec.Extra)
	if err != nil {
		return policy.Grant{}, err
	}
	pod := &policy.Pod{Name: live.Namespace + "/" + live.Name}
	for _, ip := range live.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil && !live.Spec.HostNetwork {
			pod.IPs = append(pod.IPs, addr.Unmap())
		}
	}
	if virtual.HostIP && listensOnHost(live) {
		// A Node that cannot be seen might be the control plane's.
		node, known := nodes.Node(live.Spec.NodeName)
		pod.OnControlPlane = !known || node.ControlPlane
		host, err := c.machineOf(ctx, live.Spec.NodeName)
		if err != nil {
			return policy.Grant{}, err
		}
		pod.Host, record.InstanceID = host, host.ID
	}
	return c.Policy.GrantVirtual(virtual, pod, checked, nodes, facts)
}

// realNodes adds to the cluster's real Nodes the names that a machine may take one day.
type realNodes struct {
	*cluster.View
	inventory machine.Inventory
}

func (r realNodes) IsReal(name string) bool { return r.View.IsReal(name) || r.inventory.Owns(name) }

// livePod returns the pod that the API server says the requester's token was bound to.
func (c *Controller) livePod(ctx context.Context, virtual *policy.VirtualKubelet, extra map[string]certsv1.ExtraValue) (*corev1.Pod, error) {
	name, uid := extra["authentication.kubernetes.io/pod-name"], extra["authentication.kubernetes.io/pod-uid"]
	if len(name) != 1 || len(uid) != 1 {
		return nil, refusal.New(refusal.PodNotLive, "the request's token is not bound to a pod")
	}
	account := virtual.ServiceAccount
	pod, err := c.Client.CoreV1().Pods(account.Namespace).Get(ctx, name[0], metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, refusal.New(refusal.ClusterUnavailable, "the server could not read the pod").Because(err)
	}
	if err != nil || string(pod.UID) != uid[0] || pod.Spec.ServiceAccountName != account.Name || pod.DeletionTimestamp != nil || fleet.Ended(pod) {
		return nil, refusal.New(refusal.PodNotLive, "the pod %s/%s, whose token made the request, has ended or been replaced", account.Namespace, name[0])
	}
	return pod, nil
}

func listensOnHost(pod *corev1.Pod) bool {
	return pod.Spec.HostNetwork || slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.HostPort != 0 })
	})
}
