{{- /* Roles to bind people to, with a ClusterRoleBinding. Being an admin is control-plane privilege. */}}
{{- range $name, $verbs := dict "kubelet-ca-viewer" (list "get") "kubelet-ca-admin" (list "get" "update") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "kubelet-ca.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [kubelet-ca.internal], resources: [keysets], verbs: {{ toJson $verbs }}}
  # Find a server, and verify it.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubelet-ca-bundle, kubelet-ca-config, kubelet-ca-added-store-mode, kubelet-ca-enabled], verbs: [get]}
  # The rest is what doctor, nodes list, values and the dry runs read.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt, kubelet-config, kubeadm-config, extension-apiserver-authentication], verbs: [get]}
  - {apiGroups: [""], resources: [nodes, events], verbs: [list]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  {{- if has "update" $verbs }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list]}
  - {apiGroups: [apps], resources: [daemonsets, replicasets], verbs: [get]}
  {{- end }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  {{- if include "kubelet-ca.keyless" $ }}
  # Tell a server who you are, since it is sent no token.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create]}
  {{- end }}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1beta1.metrics.k8s.io], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicybindings], verbs: [get]}
  - {apiGroups: [metrics.k8s.io], resources: [nodes], verbs: [list]}
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors, podmonitors], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [kubelet-ca-metrics-server], verbs: [get]}
{{- end }}
{{- range list "kube-system" .Release.Namespace | concat (dig "bundle" "namespaces" list .Values.config) | uniq }}
---
# For viewers. It is apart, since the ClusterRole would show them every tenant's Pods, with their environment.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-pod-viewer
  namespace: {{ . }}
  labels: {{- include "kubelet-ca.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets], verbs: [get]}
{{- end }}
---
# For people with no route to the servers. It is apart, since it opens any port of any Pod in this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-tunnel
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
