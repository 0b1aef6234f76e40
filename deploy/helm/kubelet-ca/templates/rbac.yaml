{{- $keyless := include "kubelet-ca.keyless" . -}}
{{- $addons := include "kubelet-ca.addons" . | fromJsonArray -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelet-ca-server
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
rules:
  {{- if $keyless }}
  # Approve and deny kubelets' requests, for this one signer. An admin with a token files a request to say who they are.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
  {{- else }}
  # Answer kubelets' requests, for this one signer.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/status, certificatesigningrequests/approval], verbs: [update]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve, sign]}
  {{- end }}
  # See which nodes are Ready, and where their kubelets are.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  # Find verifiers for a rotation's gates, and virtual kubelets' pods.
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  # Tell the real metrics-server from a tenant's Pod with its label.
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1beta1.metrics.k8s.io], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  # Report whether Prometheus verifies kubelets.
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors, podmonitors], verbs: [list]}
  # Learn the addresses that no node may have.
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  # Tell a new cluster from the one whose state is on the host.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  # Check remote admins.
  {{- if not $keyless }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- end }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- range $addons }}
  {{- with .apiService }}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [{{ . }}], verbs: [get, patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubelet-ca-server
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kubelet-ca-server}
{{ include "kubelet-ca.subject" . }}

{{- /* The rest is by namespace, and by name wherever RBAC can take one: it cannot for create. */}}
{{- $home := .Release.Namespace }}
{{- $rules := dict }}
{{- $grants := list
  (list $home "" "secrets" (list "kubelet-ca-keyset") (list "get" "update"))
  (list $home "" "secrets" list (list "create"))
  (list $home "" "configmaps" (list "kubelet-ca-survey") (list "get" "update"))
  (list $home "coordination.k8s.io" "leases" list (list "get" "list" "create" "update" "delete"))
  (list "kube-system" "" "configmaps" (list "extension-apiserver-authentication") (list "get"))
  (list "default" "" "services" (list "kubernetes") (list "get"))
  (list "default" "discovery.k8s.io" "endpointslices" (list "kubernetes") (list "get"))
  (list "default" "" "events" list (list "create"))
}}
{{- range prepend (dig "bundle" "namespaces" list .Values.config) $home }}
{{- $grants = append $grants (list . "" "configmaps" (list "kubelet-ca-bundle") (list "get" "update")) }}
{{- $grants = append $grants (list . "" "configmaps" list (list "create")) }}
{{- end }}
{{- with dig "clusterAPI" dict (include "kubelet-ca.machines" . | fromJson) }}
{{- if not .kubeconfig }}
{{- $grants = append $grants (list .namespace "cluster.x-k8s.io" "machines" list (list "list")) }}
{{- end }}
{{- end }}
{{- range $addons }}
{{- $namespace := first (splitList "/" .service) }}
{{- $grants = append $grants (list $namespace "" "secrets" (list .secret) (list "get" "update")) }}
{{- $grants = append $grants (list $namespace "" "secrets" list (list "create")) }}
{{- end }}
{{- range uniq $grants }}
{{- $rule := dict "apiGroups" (list (index . 1)) "resources" (list (index . 2)) "verbs" (index . 4) }}
{{- with index . 3 }}{{ $_ := set $rule "resourceNames" . }}{{ end }}
{{- $_ := set $rules (first .) (append (get $rules (first .) | default list) $rule) }}
{{- end }}
{{- range $namespace, $list := $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-server
  namespace: {{ $namespace }}
  labels: {{- include "kubelet-ca.labels" $ | nindent 4 }}
rules:
  {{- range $list }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubelet-ca-server
  namespace: {{ $namespace }}
  labels: {{- include "kubelet-ca.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubelet-ca-server}
{{ include "kubelet-ca.subject" $ }}
{{- end }}
