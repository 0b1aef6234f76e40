{{- /*
Stops `helm uninstall` while kubelets depend on the servers.

`lookup` finds nothing in `helm template`, whose output kubectl or Argo CD would apply, Job and all.
It asks for a Service that the installer can read, since Helm lets nobody grant a right that they lack.
*/}}
{{- if lookup "v1" "Service" "default" "kubernetes" }}
{{- $name := "kubelet-ca-pre-delete" }}
{{- $keyless := include "kubelet-ca.keyless" . }}
{{- /* The servers' own name would make the Pod one of the DaemonSet's. */}}
{{- $labels := merge (dict "app.kubernetes.io/name" $name) (include "kubelet-ca.labels" . | fromYaml) }}
{{- $before := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $clusterWide := dict "name" $name "labels" $labels "annotations" $before }}
{{- $namespaced := merge (dict "namespace" .Release.Namespace) $clusterWide }}
{{- /* A rollback gives these hooks to a later revision, and an earlier one shows whether the last upgrade failed. */}}
{{- $records := list }}
{{- range untilStep (sub .Release.Revision 10 | max 1 | int) (add .Release.Revision 11 | int) 1 }}
{{- $records = append $records (printf "sh.helm.release.v1.%s.v%d" $.Release.Name .) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $clusterWide }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $namespaced }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubelet-ca-bundle], verbs: [get]}
  # Take the mark `uninstalling` off this release, or Helm would refuse to upgrade it.
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $records }}, verbs: [get, update]}
{{- range $kind, $metadata := dict "ClusterRole" $clusterWide "Role" $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # An older Helm shows only this name, and so does any Helm that cannot read the Pod's log.
  name: kubelet-ca-in-use--run-kubelet-ca-disable-or-pass--no-hooks
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
  annotations: {{ toJson (merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $before) }}
spec:
  backoffLimit: 0
  # Helm waits for five minutes.
  activeDeadlineSeconds: 270
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      # It reaches the API server and the kubelets from where the servers do.
      hostNetwork: {{ not $keyless }}
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $key := list "affinity" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      nodeSelector: {{- include "kubelet-ca.nodeSelector" . | nindent 8 }}
      tolerations: {{- include "kubelet-ca.tolerations" . | nindent 8 }}
      containers:
        - name: check
          image: {{ include "kubelet-ca.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - pre-delete
            - --namespace={{ .Release.Namespace }}
            - --helm-record={{ join "," $records }}
          {{- if and .Values.ports.apiServer (not $keyless) }}
          env:
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ .Values.ports.apiServer | quote }}
          {{- end }}
          # It asks for nothing, so that it fits on a full host.
          resources: {requests: {cpu: "0", memory: "0"}, limits: {memory: 512Mi}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
