{{- $keyless := include "kubelet-ca.keyless" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubelet-ca
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubelet-ca-config
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
data:
  server.yaml: | {{- include "kubelet-ca.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: {{ if $keyless }}Deployment{{ else }}DaemonSet{{ end }}
metadata:
  name: kubelet-ca
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
  annotations: {{- toYaml (merge (dict "kubelet-ca.internal/agent-image" (include "kubelet-ca.agentImage" .)) (.Values.annotations | default dict)) | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubelet-ca
  minReadySeconds: 10
  {{- if $keyless }}
  replicas: 2
  {{- end }}
  {{- with .Values.updateStrategy }}
  {{ if $keyless }}strategy{{ else }}updateStrategy{{ end }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "kubelet-ca.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.ports.http) }}
      annotations: {{- toYaml (merge (dict "checksum/config" (include "kubelet-ca.config" . | sha256sum)) (.Values.podAnnotations | default dict) $scrape) | nindent 8 }}
    spec:
      serviceAccountName: kubelet-ca
      {{- if $keyless }}
      securityContext: {runAsNonRoot: true, fsGroup: 65534}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app.kubernetes.io/name: kubelet-ca}}}
      {{- else }}
      # No CNI and no cluster DNS, and nodes' source addresses arrive unchanged.
      hostNetwork: true
      {{- end }}
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName }}
      nodeSelector: {{- include "kubelet-ca.nodeSelector" . | nindent 8 }}
      tolerations: {{- include "kubelet-ca.tolerations" . | nindent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: server
          image: {{ include "kubelet-ca.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # `kubelet-ca doctor` shows why a server exited, even while `logs` does not work.
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - --config=/config/server.yaml
          env:
            - name: KUBELET_CA_REPLICA
              valueFrom: {fieldRef: {fieldPath: {{ if $keyless }}metadata.name{{ else }}spec.nodeName{{ end }}}}
            # The host's address. Until a cloud provider has initialised the Node, status.podIP
            # is empty and the server uses loopback, while status.hostIP would keep it from starting.
            - name: KUBELET_CA_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- if and .Values.ports.apiServer (not $keyless) }}
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ .Values.ports.apiServer | quote }}
            {{- end }}
            {{- if $keyless }}
            # It signs nothing, so it has the time to collect garbage often.
            - name: GOGC
              value: "30"
            {{- end }}
            {{- with .Values.region }}
            - name: AWS_REGION
              value: {{ . | quote }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .Values.ports.grpc }}}
            - {name: http, containerPort: {{ .Values.ports.http }}}
          startupProbe:
            httpGet: { {{- if not $keyless }}host: 127.0.0.1, {{ end }}path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { {{- if not $keyless }}host: 127.0.0.1, {{ end }}path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { {{- if not $keyless }}host: 127.0.0.1, {{ end }}path: /readyz, port: http}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- if $keyless }}
            runAsUser: 65534
            runAsGroup: 65534
            {{- else }}
            # The CA's key is root's, with mode 0600. Owning it takes no capability.
            runAsUser: 0
            runAsGroup: 0
            {{- end }}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            {{- if not $keyless }}
            - {name: ca-cert, mountPath: {{ .Values.hostPaths.caCert }}, readOnly: true}
            {{- end }}
            {{- with include "kubelet-ca.caKey" . }}
            - {name: ca-key, mountPath: {{ . }}, readOnly: true}
            {{- end }}
            {{- with include "kubelet-ca.managementKubeconfig" . }}
            - {name: management, mountPath: {{ quote . }}, readOnly: true{{ if $.Values.managementKubeconfigSecret }}, subPath: value{{ end }}}
            {{- end }}
            {{- range $i, $file := include "kubelet-ca.joinFiles" . | fromJsonArray }}
            - {name: join-{{ $i }}, mountPath: {{ quote $file }}, readOnly: true}
            {{- end }}
            {{- if not $keyless }}
            - {name: imported-keys, mountPath: {{ .Values.hostPaths.importedKeys }}, readOnly: true}
            {{- end }}
            - {name: state, mountPath: {{ .Values.hostPaths.state }}}
            - {name: socket, mountPath: {{ .Values.hostPaths.socket }}}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: kubelet-ca-config}}
        {{- if not $keyless }}
        - {name: ca-cert, hostPath: {path: {{ .Values.hostPaths.caCert }}, type: File}}
        {{- end }}
        {{- with include "kubelet-ca.caKey" . }}
        - {name: ca-key, hostPath: {path: {{ . }}, type: File}}
        {{- end }}
        {{- with include "kubelet-ca.managementKubeconfig" . }}
        {{- if $.Values.managementKubeconfigSecret }}
        - {name: management, secret: {secretName: {{ quote $.Values.managementKubeconfigSecret }}, defaultMode: 256}}
        {{- else }}
        - {name: management, hostPath: {path: {{ quote . }}, type: File}}
        {{- end }}
        {{- end }}
        {{- range $i, $file := include "kubelet-ca.joinFiles" . | fromJsonArray }}
        - {name: join-{{ $i }}, hostPath: {path: {{ quote $file }}, type: File}}
        {{- end }}
        {{- if $keyless }}
        - {name: state, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        {{- else }}
        - {name: imported-keys, hostPath: {path: {{ .Values.hostPaths.importedKeys }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ .Values.hostPaths.state }}, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: {{ .Values.hostPaths.socket }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
