# `kubelet-ca values` reads a cluster, and prints the values that it needs.

# Required. On AWS it is the name in the instances' kubernetes.io/cluster/NAME tag.
clusterName: ""
# On AWS: the ARNs of the roles of all nodes, the control plane's too. With none, and no machines.aws, the server does not use AWS.
nodeRoles: []
# On AWS. Empty: ask the instance metadata service.
region: ""

# Every other machine (docs/machines.md). This or nodeRoles is required. For example:
#   ranges: [{nodeNames: ["rack*"], cidrs: [192.0.2.0/24]}]
#   static: [{name: gpu1.dc.example, addresses: [192.0.2.24]}]
#   clusterAPI: {kubeconfig: /etc/kubelet-ca/management.conf, namespace: default, cluster: prod}
#   aws: [{region: eu-west-1, assumeRole: "arn:aws:iam::444455556666:role/kubelet-ca-inventory"}]
machines: {}
# A Secret whose key `value` is mounted as machines.clusterAPI.kubeconfig. Empty: mount the host's file of that name.
managementKubeconfigSecret: ""

# Let instances join with no bootstrap token (docs/agent.md). For example:
#   roles: ["arn:aws:iam::111122223333:role/nodes"]
#   apiServer: https://api.prod.example:6443
# join.caCert and join.caKey are paths on the control-plane hosts, and default to those in hostPaths.
join: {}

# A built chart pins both images to the digests of its own release, unless you set tag, digest or agentImage.
image:
  # Required. `make push` and `make dist` fill it in with your registry.
  repository: ""
  # Empty: the chart's appVersion, which `make dist` sets to the release's.
  tag: ""
  # Such as sha256:4f2a... It pins the image, whatever the tag. agentImage must then have a digest too.
  digest: ""
  pullPolicy: IfNotPresent
# The agent's image, for the Pods of `kubelet-ca enable`. Empty: the one beside the server's, with its tag.
agentImage: ""
imagePullSecrets: []

# Where the first CA comes from (docs/rotation.md). Once there is a keyset, only a rotation changes the CA.
ca:
  # files: hostPaths.caCert and caKey. generate: a new key, kept in the keyset. kms: kmsKey.
  # none: no key, so the servers only approve, in a Deployment that needs nothing of its host (docs/approve-only.md).
  source: files
  kmsKey: ""
  # With none: let the servers run on workers, for a cluster that has no control-plane Node. Helm does that by itself where it can see so.
  onWorkers: false

# Paths on the control-plane hosts. Each has the same path in the container.
hostPaths:
  caCert: /etc/kubernetes/pki/ca.crt
  # Mounted only with ca.source: files, or for joining. Set it to "" once its CA is retired, unless nodes join with it.
  caKey: /etc/kubernetes/pki/ca.key
  # For `kubelet-ca ca stage --cert FILE --key PATH`.
  importedKeys: /etc/kubelet-ca/keys
  state: /var/lib/kubelet-ca
  socket: /run/kubelet-ca

ports:
  grpc: 8447
  http: 8448
  # Each server calls the API server on its own host, so it needs no kube-proxy. If that fails, it moves to another.
  # 0 goes through the kubernetes Service instead.
  apiServer: 6443

# The server keys lifetime, log, audit, sts, policy, csr, bundle and limits (docs/configuration.md),
# such as `policy: {sourceAddress: ignore}`.
config: {}

# Services to keep a TLS Secret for, with the RBAC to do it. For example:
#   - {service: kube-system/metrics-server, secret: metrics-server-tls, apiService: v1beta1.metrics.k8s.io}
addons: []

nodeSelector:
  node-role.kubernetes.io/control-plane: ""
# It has to run on a node that is not Ready, or that the cloud controller has yet to initialise.
# With ca.source: none, this default stands for only that taint and the control plane's, so that Pods leave a dead node.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# Enough for 5,000 nodes; docs/performance.md has other sizes.
resources:
  requests: {cpu: 250m, memory: 192Mi}
  limits: {memory: 512Mi}
env: []
affinity: {}
updateStrategy: {}
extraVolumes: []
extraVolumeMounts: []

# For the servers' objects and the monitoring ones.
labels: {}
# For the DaemonSet, or the Deployment.
annotations: {}
podLabels: {}
podAnnotations: {}
# Such as eks.amazonaws.com/role-arn, for a role of the servers' own.
serviceAccountAnnotations: {}

# The first two need the Prometheus Operator. The dashboard is a ConfigMap, as Grafana's sidecar reads them.
monitoring:
  podMonitor: {enabled: false, labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# metrics-server, with both hops verified. Remove any other install of it first.
metricsServer:
  enabled: false
  image: registry.k8s.io/metrics-server/metrics-server:v0.8.1
  replicas: 1
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # The spec of a PodDisruptionBudget, such as {minAvailable: 1}. Empty: none.
  podDisruptionBudget: {}
  resources:
    requests: {cpu: 100m, memory: 200Mi}
