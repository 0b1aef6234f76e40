package ban

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	certsv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// A GrantError means that RBAC lets the node read Secrets, which no ban can stop.
type GrantError struct{ Namespaces []string }

func (e GrantError) Error() string {
	return "RBAC lets it read Secrets in " + text.List(e.Namespaces, 5) + "; remove that binding"
}

// CheckGone fails if a node has a Node or a Pod. Pods are scheduled to the first, and open Secrets to it.
func CheckGone(ctx context.Context, client kubernetes.Interface, node string) error {
	_, found, err := fleet.Read(ctx, client, node)
	if err != nil {
		return err
	}
	if found {
		return fmt.Errorf("the Node %s exists", node)
	}
	pods, err := PodsOn(ctx, client, node)
	if len(pods) > 0 {
		return fmt.Errorf("the Pod %s/%s is bound to %s", pods[0].Namespace, pods[0].Name, node)
	}
	return err
}

// CheckWrites has the node register and renew its client certificate, in dry runs. It fails unless the ban refuses both.
func CheckWrites(ctx context.Context, asNode kubernetes.Interface, node string) error {
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	_, err := asNode.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, dryRun)
	if err := wantBanned(err, node, "register"); err != nil {
		return err
	}
	request, err := renewalOf(node)
	if err != nil {
		return err
	}
	_, err = asNode.CertificatesV1().CertificateSigningRequests().Create(ctx, request, dryRun)
	return wantBanned(err, node, "renew its certificate")
}

// wantBanned accepts no other refusal, since that may only mean that the operator cannot act as the node.
func wantBanned(err error, node, what string) error {
	switch {
	case err == nil, apierrors.IsAlreadyExists(err):
		return fmt.Errorf("in a dry run, the API server let %s %s", node, what)
	case strings.Contains(err.Error(), ObjectName(node)):
		return nil
	}
	return fmt.Errorf("trying to %s as %s: %w", what, node, err)
}

// renewalOf returns a valid request, since the API server checks that before it asks any policy.
func renewalOf(node string) (*certsv1.CertificateSigningRequest, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	subject := pkix.Name{CommonName: policy.NodePrefix + node, Organization: []string{policy.NodeGroup}}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: subject}, key)
	return &certsv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "kubelet-ca-dry-run-"},
		Spec: certsv1.CertificateSigningRequestSpec{
			Request:    pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
			SignerName: certsv1.KubeAPIServerClientKubeletSignerName,
			Usages:     []certsv1.KeyUsage{certsv1.UsageDigitalSignature, certsv1.UsageClientAuth},
		},
	}, err
}

// CheckRights fails if the node may still have what its Pods gave it, or if RBAC lets it read any Secret.
// It asks what is allowed, so that no Secret or token is sent.
func (b *Ban) CheckRights(ctx context.Context, client, asNode kubernetes.Interface) error {
	if err := b.checkRBAC(ctx, client, asNode); err != nil {
		return err
	}
	for _, exposure := range b.Exposed {
		namespace, name, _ := strings.Cut(exposure.Name, "/")
		asked := &authorizationv1.ResourceAttributes{Namespace: namespace, Name: name, Verb: "get", Resource: "secrets"}
		switch exposure.Kind {
		case audit.ExposedSecret:
		case audit.ExposedAccount:
			asked.Verb = "create"
			asked.Resource = "serviceaccounts"
			asked.Subresource = "token"
		case audit.ExposedCertificate, audit.ExposedMore:
			continue
		}
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: asked}}
		review, err := asNode.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
		if err != nil {
			return fmt.Errorf("asking what %s may do: %w", b.Node, err)
		}
		if review.Status.Allowed {
			return fmt.Errorf("%s may still have the %s %s", b.Node, exposure.Kind, exposure.Name)
		}
	}
	return nil
}

func (b *Ban) checkRBAC(ctx context.Context, client, asNode kubernetes.Interface) error {
	namespaces, err := client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	var open []string
	for i := range namespaces.Items {
		namespace := namespaces.Items[i].Name
		review := &authorizationv1.SelfSubjectRulesReview{Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: namespace}}
		review, err := asNode.AuthorizationV1().SelfSubjectRulesReviews().Create(ctx, review, metav1.CreateOptions{})
		if err != nil {
			return fmt.Errorf("asking what %s may do: %w", b.Node, err)
		}
		if slices.ContainsFunc(review.Status.ResourceRules, readsSecrets) {
			open = append(open, namespace)
		}
	}
	if len(open) > 0 {
		return GrantError{Namespaces: open}
	}
	return nil
}

func readsSecrets(rule authorizationv1.ResourceRule) bool {
	covers := func(listed []string, wanted ...string) bool {
		return slices.ContainsFunc(listed, func(one string) bool { return one == "*" || slices.Contains(wanted, one) })
	}
	return covers(rule.APIGroups, "") && covers(rule.Resources, "secrets") && covers(rule.Verbs, "get", "list", "watch")
}
