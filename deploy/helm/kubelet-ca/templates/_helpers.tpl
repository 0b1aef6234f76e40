{{/* Names are fixed, since a cluster has one kubelet-ca and the server knows its objects by name. */}}
{{- define "kubelet-ca.labels" -}}
app.kubernetes.io/name: kubelet-ca
app.kubernetes.io/version: {{ .Chart.AppVersion | trunc 63 | trimAll "-._" | quote }}
{{- end }}

{{- define "kubelet-ca.subject" -}}
subjects:
  - {kind: ServiceAccount, name: kubelet-ca, namespace: {{ .Release.Namespace }}}
{{- end }}

{{- define "kubelet-ca.addons" -}}
{{- $addons := .Values.addons -}}
{{- if .Values.metricsServer.enabled -}}
{{- $addons = append $addons (dict "service" (print .Release.Namespace "/metrics-server") "secret" "metrics-server-tls" "apiService" "v1beta1.metrics.k8s.io") -}}
{{- end -}}
{{- toJson $addons -}}
{{- end }}

{{- define "kubelet-ca.config" -}}
{{- $paths := .Values.hostPaths -}}
{{- $config := dict
  "clusterName" .Values.clusterName
  "nodeRoles" .Values.nodeRoles
  "caCert" $paths.caCert
  "caKey" $paths.caKey
  "stateDir" $paths.state
  "adminSocket" (print $paths.socket "/admin.sock")
  "listen" (print ":" .Values.ports.grpc)
  "httpListen" (print ":" .Values.ports.http)
  "namespace" .Release.Namespace
  "keyset" (dict "store" "secret")
  "audit" (dict "stdout" true)
  "log" (dict "format" "json")
  "addons" (include "kubelet-ca.addons" . | fromJsonArray)
-}}
{{- toYaml (mergeOverwrite $config (deepCopy .Values.config)) -}}
{{- end }}
