# The lab's etcd is older than the paths that kubeadm's probes ask for.
spec:
  containers:
    - name: etcd
      startupProbe: null
      livenessProbe: null
      readinessProbe: null
