# For Kubernetes 1.31 and later. kubeadm-v1beta3.yaml has the same for 1.30.
#
# Add these to your kubeadm config. `kubeadm init` stores them in the cluster, so
# they reach joining nodes and survive `kubeadm upgrade`.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  # On a running cluster, add this only once `kubelet-ca nodes list` shows every node as ok.
  # kubeadm writes this file on every control-plane host, so a new host needs nothing of kubelet-ca's.
  extraArgs:
    - {name: kubelet-certificate-authority, value: /etc/kubernetes/pki/ca.crt}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
serverTLSBootstrap: true
