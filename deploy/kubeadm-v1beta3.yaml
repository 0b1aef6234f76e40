# kubeadm.yaml, for Kubernetes 1.30 and for any config that is still in this older form.
apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
apiServer:
  # On a running cluster, add this only once `kubelet-ca nodes list` shows every node as ok.
  extraArgs:
    kubelet-certificate-authority: /etc/kubernetes/pki/ca.crt
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
serverTLSBootstrap: true
