apiVersion: v2
name: kubelet-ca
description: Serving certificates for kubelets, so that metrics-server needs no --kubelet-insecure-tls
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
home: https://github.com/kubeletca/kubelet-ca
# `make dist` fills these in. They are not values, which `helm upgrade --reuse-values` would carry over to the next release.
annotations:
  kubelet-ca.internal/kubelet-ca-server-digest: ""
  kubelet-ca.internal/kubelet-ca-agent-digest: ""
