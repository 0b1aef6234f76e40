---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: metrics-server, namespace: kube-system}
---
# Source: kubelet-ca/templates/server.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubelet-ca
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
---
# Source: kubelet-ca/templates/server.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubelet-ca-config
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
data:
  server.yaml: |
    addons:
    - apiService: v1beta1.metrics.k8s.io
      secret: metrics-server-tls
      service: kube-system/metrics-server
    adminSocket: /run/kubelet-ca/admin.sock
    audit:
      stdout: true
    caCert: /etc/kubernetes/pki/ca.crt
    caKey: /etc/kubernetes/pki/ca.key
    clusterName: CLUSTER_NAME
    httpListen: :8448
    keyset:
      store: secret
    listen: :8447
    log:
      format: json
    namespace: kube-system
    nodeRoles:
    - arn:aws:iam::111122223333:role/NODE_ROLE
    stateDir: /var/lib/kubelet-ca
---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: kubelet-ca-metrics-server}
rules:
  - {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelet-ca-metrics-reader
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [metrics.k8s.io], resources: [nodes, pods], verbs: [get, list, watch]}
---
# Source: kubelet-ca/templates/operators.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelet-ca-admin
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [kubelet-ca.internal], resources: [keysets], verbs: ["get","update"]}
  # Find a server, and verify it.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubelet-ca-bundle, kubelet-ca-config, kubelet-ca-added-store-mode, kubelet-ca-enabled], verbs: [get]}
  # The rest is what doctor, nodes list, values and the dry runs read.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt, kubelet-config, kubeadm-config, extension-apiserver-authentication], verbs: [get]}
  - {apiGroups: [""], resources: [nodes, events], verbs: [list]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list]}
  - {apiGroups: [apps], resources: [daemonsets, replicasets], verbs: [get]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1beta1.metrics.k8s.io], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicybindings], verbs: [get]}
  - {apiGroups: [metrics.k8s.io], resources: [nodes], verbs: [list]}
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors, podmonitors], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [kubelet-ca-metrics-server], verbs: [get]}
---
# Source: kubelet-ca/templates/operators.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelet-ca-viewer
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [kubelet-ca.internal], resources: [keysets], verbs: ["get"]}
  # Find a server, and verify it.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubelet-ca-bundle, kubelet-ca-config, kubelet-ca-added-store-mode, kubelet-ca-enabled], verbs: [get]}
  # The rest is what doctor, nodes list, values and the dry runs read.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt, kubelet-config, kubeadm-config, extension-apiserver-authentication], verbs: [get]}
  - {apiGroups: [""], resources: [nodes, events], verbs: [list]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1beta1.metrics.k8s.io], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicies], verbs: [list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicybindings], verbs: [get]}
  - {apiGroups: [metrics.k8s.io], resources: [nodes], verbs: [list]}
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors, podmonitors], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [kubelet-ca-metrics-server], verbs: [get]}
---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubelet-ca-server
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  # Answer kubelets' requests, for this one signer.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/status, certificatesigningrequests/approval], verbs: [update]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve, sign]}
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
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1beta1.metrics.k8s.io], verbs: [get, patch]}
---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kubelet-ca-metrics-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubelet-ca-metrics-server"}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: kube-system}]
---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kubelet-ca-metrics-server-delegator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: kube-system}]
---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubelet-ca-server
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kubelet-ca-server}
subjects:
  - {kind: ServiceAccount, name: kubelet-ca, namespace: kube-system}
---
# Source: kubelet-ca/templates/operators.yaml
# For viewers. It is apart, since the ClusterRole would show them every tenant's Pods, with their environment.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-pod-viewer
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets], verbs: [get]}
---
# Source: kubelet-ca/templates/operators.yaml
# For people with no route to the servers. It is apart, since it opens any port of any Pod in this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-tunnel
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}

---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-server
  namespace: default
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {"apiGroups":[""],"resourceNames":["kubernetes"],"resources":["services"],"verbs":["get"]}
  - {"apiGroups":["discovery.k8s.io"],"resourceNames":["kubernetes"],"resources":["endpointslices"],"verbs":["get"]}
  - {"apiGroups":[""],"resources":["events"],"verbs":["create"]}
---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubelet-ca-server
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
rules:
  - {"apiGroups":[""],"resourceNames":["kubelet-ca-keyset"],"resources":["secrets"],"verbs":["get","update"]}
  - {"apiGroups":[""],"resources":["secrets"],"verbs":["create"]}
  - {"apiGroups":[""],"resourceNames":["kubelet-ca-survey"],"resources":["configmaps"],"verbs":["get","update"]}
  - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["get","list","create","update","delete"]}
  - {"apiGroups":[""],"resourceNames":["extension-apiserver-authentication"],"resources":["configmaps"],"verbs":["get"]}
  - {"apiGroups":[""],"resourceNames":["kubelet-ca-bundle"],"resources":["configmaps"],"verbs":["get","update"]}
  - {"apiGroups":[""],"resources":["configmaps"],"verbs":["create"]}
  - {"apiGroups":[""],"resourceNames":["metrics-server-tls"],"resources":["secrets"],"verbs":["get","update"]}
---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kubelet-ca-metrics-server, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: kube-system}]
---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubelet-ca-server
  namespace: default
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubelet-ca-server}
subjects:
  - {kind: ServiceAccount, name: kubelet-ca, namespace: kube-system}
---
# Source: kubelet-ca/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubelet-ca-server
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubelet-ca-server}
subjects:
  - {kind: ServiceAccount, name: kubelet-ca, namespace: kube-system}

---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: v1
kind: Service
metadata: {name: metrics-server, namespace: kube-system}
spec:
  selector: {app.kubernetes.io/name: metrics-server}
  ports: [{name: https, port: 443, targetPort: https}]
---
# Source: kubelet-ca/templates/server.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubelet-ca
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubelet-ca
    app.kubernetes.io/version: "0.1.0"
  annotations:
    kubelet-ca.internal/agent-image: registry.example.com/kubelet-ca-agent:0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubelet-ca
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubelet-ca
        app.kubernetes.io/version: "0.1.0"
      annotations:
        checksum/config: fbf7b016e3d3e88b168d2255e162dc3d49e0540b37e46abdc5a87a5e86155de0
        prometheus.io/port: "8448"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: kubelet-ca
      # No CNI and no cluster DNS, and nodes' source addresses arrive unchanged.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - operator: Exists
      containers:
        - name: server
          image: registry.example.com/kubelet-ca-server:0.1.0
          imagePullPolicy: IfNotPresent
          # `kubelet-ca doctor` shows why a server exited, even while `logs` does not work.
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - --config=/config/server.yaml
          env:
            - name: KUBELET_CA_REPLICA
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The host's address. Until a cloud provider has initialised the Node, status.podIP
            # is empty and the server uses loopback, while status.hostIP would keep it from starting.
            - name: KUBELET_CA_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KUBERNETES_SERVICE_PORT
              value: "6443"
          ports:
            - {name: grpc, containerPort: 8447}
            - {name: http, containerPort: 8448}
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 250m
              memory: 192Mi
          securityContext:
            # The CA's key is root's, with mode 0600. Owning it takes no capability.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: ca-cert, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
            - {name: ca-key, mountPath: /etc/kubernetes/pki/ca.key, readOnly: true}
            - {name: imported-keys, mountPath: /etc/kubelet-ca/keys, readOnly: true}
            - {name: state, mountPath: /var/lib/kubelet-ca}
            - {name: socket, mountPath: /run/kubelet-ca}
      volumes:
        - {name: config, configMap: {name: kubelet-ca-config}}
        - {name: ca-cert, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
        - {name: ca-key, hostPath: {path: /etc/kubernetes/pki/ca.key, type: File}}
        - {name: imported-keys, hostPath: {path: /etc/kubelet-ca/keys, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/kubelet-ca, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: /run/kubelet-ca, type: DirectoryOrCreate}}

---
# Source: kubelet-ca/templates/metrics-server.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: metrics-server
  namespace: kube-system
  labels: {app.kubernetes.io/name: metrics-server}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: metrics-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: metrics-server}
    spec:
      serviceAccountName: metrics-server
      priorityClassName: system-cluster-critical
      containers:
        - name: metrics-server
          image: registry.k8s.io/metrics-server/metrics-server:v0.8.1
          args:
            - --secure-port=10250
            - --tls-cert-file=/etc/metrics-server/tls/tls.crt
            - --tls-private-key-file=/etc/metrics-server/tls/tls.key
            - --kubelet-certificate-authority=/etc/metrics-server/kubelet-ca/ca.crt
            - --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname
            - --kubelet-use-node-status-port
            - --metric-resolution=15s
          ports: [{name: https, containerPort: 10250}]
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
          resources: {"requests":{"cpu":"100m","memory":"200Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tls, mountPath: /etc/metrics-server/tls, readOnly: true}
            - {name: kubelet-ca, mountPath: /etc/metrics-server/kubelet-ca, readOnly: true}
      # The pod waits until the server has written both.
      volumes:
        - {name: tls, secret: {secretName: metrics-server-tls}}
        - {name: kubelet-ca, configMap: {name: kubelet-ca-bundle}}

---
# Source: kubelet-ca/templates/metrics-server.yaml
# kubelet-ca keeps spec.caBundle.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: metrics-server, namespace: kube-system, port: 443}
