{{/* Names are fixed, since a cluster has one kubelet-ca and the server knows its objects by name. */}}
{{- define "kubelet-ca.labels" -}}
{{- include "kubelet-ca.labelsWith" (list . dict) -}}
{{- end }}

{{/* Nothing overrides the name, since the DaemonSet and the admin command find the Pods by it. */}}
{{- define "kubelet-ca.labelsWith" -}}
{{- $ := first . -}}
{{- with omit (merge dict (last . | default dict) ($.Values.labels | default dict)) "app.kubernetes.io/name" "app.kubernetes.io/version" -}}
{{ toYaml . }}
{{ end -}}
app.kubernetes.io/name: kubelet-ca
app.kubernetes.io/version: {{ $.Chart.AppVersion | trunc 63 | trimAll "-._" | quote }}
{{- end }}

{{/* The release's digest for a program's image, unless the values choose the images themselves. */}}
{{- define "kubelet-ca.pin" -}}
{{- $ := index . 0 -}}
{{- if not (or $.Values.image.tag $.Values.image.digest $.Values.agentImage) -}}
{{ with index $.Chart.Annotations (printf "kubelet-ca.internal/%s-digest" (index . 1)) }}@{{ . }}{{ end }}
{{- end -}}
{{- end }}

{{- define "kubelet-ca.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- include "kubelet-ca.pin" (list . "kubelet-ca-server") }}
{{- end }}

{{/* A server's image with a name of its own says nothing of the agent's. */}}
{{- define "kubelet-ca.agentImage" -}}
{{- if and .Values.image.digest (not (contains "@sha256:" (.Values.agentImage | default ""))) -}}
{{- fail "image.digest pins only the server's image. The agent's runs as root on every host, so pin it too: set agentImage to REGISTRY/kubelet-ca-agent@sha256:DIGEST" -}}
{{- end -}}
{{- if .Values.agentImage -}}
{{ .Values.agentImage }}
{{- else if hasSuffix "kubelet-ca-server" .Values.image.repository -}}
{{ trimSuffix "server" .Values.image.repository }}agent:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- include "kubelet-ca.pin" (list . "kubelet-ca-agent") }}
{{- end -}}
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

{{- define "kubelet-ca.keyless" -}}
{{- if eq .Values.ca.source "none" }}true{{ end -}}
{{- end }}

{{/* Keyless servers may run on workers if the values say so, or Helm can see that there is no other Node. `helm template` sees nothing. */}}
{{- define "kubelet-ca.nodeSelector" -}}
{{- $selector := .Values.nodeSelector | default dict -}}
{{- $label := "node-role.kubernetes.io/control-plane" -}}
{{- if and (include "kubelet-ca.keyless" .) (hasKey $selector $label) -}}
{{- $nodes := (lookup "v1" "Node" "" "").items -}}
{{- $hosted := not (empty $nodes) -}}
{{- range $nodes -}}
{{- if hasKey (.metadata.labels | default dict) $label }}{{ $hosted = false }}{{ end -}}
{{- end -}}
{{- if or $hosted .Values.ca.onWorkers }}{{ $selector = omit $selector $label }}{{ end -}}
{{- end -}}
{{- toYaml $selector -}}
{{- end }}

{{- define "kubelet-ca.tolerations" -}}
{{- if and (include "kubelet-ca.keyless" .) (eq (toJson .Values.tolerations) `[{"operator":"Exists"}]`) -}}
- {key: node-role.kubernetes.io/control-plane, operator: Exists}
- {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
- {key: CriticalAddonsOnly, operator: Exists}
{{- else -}}
{{- toYaml .Values.tolerations -}}
{{- end -}}
{{- end }}

{{- define "kubelet-ca.caKey" -}}
{{- if eq .Values.ca.source "files" }}{{ .Values.hostPaths.caKey }}{{ end -}}
{{- end }}

{{/* The server's join settings with both files named, or none if nobody may join. */}}
{{- define "kubelet-ca.join" -}}
{{- $join := deepCopy (.Values.join | default dict) -}}
{{- if $join.roles -}}
{{- $_ := required "join.roles needs join.apiServer, the URL at which nodes reach the API server" $join.apiServer -}}
{{- $_ = set $join "caCert" ($join.caCert | default .Values.hostPaths.caCert) -}}
{{- $_ = set $join "caKey" ($join.caKey | default .Values.hostPaths.caKey | required "join.roles needs the key of the API server's client CA: set join.caKey") -}}
{{- toJson $join -}}
{{- else -}}
{}
{{- end -}}
{{- end }}

{{/* Those of its files that are not mounted already. */}}
{{- define "kubelet-ca.joinFiles" -}}
{{- $join := include "kubelet-ca.join" . | fromJson -}}
{{- toJson (without (list $join.caCert $join.caKey | compact | uniq) .Values.hostPaths.caCert (include "kubelet-ca.caKey" .)) -}}
{{- end }}

{{/* A source may be under machines or under config.machines. A merge of both would drop one list. */}}
{{- define "kubelet-ca.machines" -}}
{{- $machines := deepCopy (.Values.machines | default dict) -}}
{{- range $source, $value := .Values.config.machines | default dict -}}
{{- if not (get $machines $source) -}}
{{- $_ := set $machines $source $value -}}
{{- else if not (deepEqual $value (get $machines $source)) -}}
{{- fail (printf "machines.%s and config.machines.%s are both set; put all of it under machines.%s, and remove config.machines.%s" $source $source $source $source) -}}
{{- end -}}
{{- end -}}
{{- toJson $machines -}}
{{- end }}

{{- define "kubelet-ca.managementKubeconfig" -}}
{{- dig "clusterAPI" "kubeconfig" "" (include "kubelet-ca.machines" . | fromJson) -}}
{{- end }}

{{- define "kubelet-ca.config" -}}
{{- $paths := .Values.hostPaths -}}
{{- $config := dict
  "clusterName" .Values.clusterName
  "nodeRoles" .Values.nodeRoles
  "caCert" $paths.caCert
  "caKey" (include "kubelet-ca.caKey" .)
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
{{- with include "kubelet-ca.join" . | fromJson -}}
{{- $_ := set $config "join" . -}}
{{- end -}}
{{- $machines := include "kubelet-ca.machines" . | fromJson -}}
{{- if compact (values $machines) -}}
{{- $_ := set $config "machines" $machines -}}
{{- else if not (or .Values.nodeRoles $config.join) -}}
{{- fail "set nodeRoles for machines on AWS, or machines for any others" -}}
{{- end -}}
{{- if include "kubelet-ca.keyless" . -}}
{{- range $key, $set := dict "metricsServer.enabled" .Values.metricsServer.enabled "addons" .Values.addons "join.roles" $config.join "config.lifetime" .Values.config.lifetime -}}
{{- if $set }}{{ fail (print $key " needs a CA, and with ca.source: none kube-controller-manager signs") }}{{ end -}}
{{- end -}}
{{- if and (include "kubelet-ca.managementKubeconfig" .) (not .Values.managementKubeconfigSecret) -}}
{{- fail "with ca.source: none the servers mount no file of a host, so set managementKubeconfigSecret" -}}
{{- end -}}
{{- $_ := set $config "caCert" "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt" -}}
{{- /* kube-controller-manager sets the pace, so more would only take memory. */ -}}
{{- $_ = set $config "csr" (dict "workers" 8) -}}
{{- end -}}
{{- $source := .Values.ca.source -}}
{{- $kmsKey := .Values.ca.kmsKey | default "" -}}
{{- if eq (eq $source "kms") (empty $kmsKey) -}}
{{- fail "ca.source: kms and ca.kmsKey need each other" -}}
{{- else if ne $source "files" -}}
{{- $config = merge $config (dict "caSource" $source "caKMSKey" $kmsKey) -}}
{{- end -}}
{{- toYaml (mergeOverwrite $config (deepCopy (omit .Values.config "machines"))) -}}
{{- end }}
