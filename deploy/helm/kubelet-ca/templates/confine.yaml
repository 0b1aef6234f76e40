{{- /*
RBAC cannot limit create to a name. Without this, whoever hosts a keyless server could make a bootstrap token or
a service account's token, take the control plane's Leases, or replace the ConfigMap that says the servers have no CA.
*/}}
{{- if include "kubelet-ca.keyless" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubelet-ca-server
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [secrets, configmaps], operations: [CREATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: by-a-server
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:kubelet-ca"
  variables:
    - name: name
      expression: "object == null ? oldObject.metadata.name : object.metadata.name"
  validations:
    - expression: request.resource.resource != "secrets" || (variables.name == "kubelet-ca-keyset" && object.type == "Opaque")
      message: a kubelet-ca server may create no Secret but its keyset
    - expression: request.resource.resource != "configmaps" || variables.name in ["kubelet-ca-bundle", "kubelet-ca-survey"]
      message: a kubelet-ca server may create no ConfigMap but its bundle and its survey
    - expression: request.resource.resource != "leases" || variables.name.startsWith("kubelet-ca-")
      message: a kubelet-ca server may write only its own Leases
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubelet-ca-server
  labels: {{- include "kubelet-ca.labels" . | nindent 4 }}
spec:
  policyName: kubelet-ca-server
  validationActions: [Deny]
{{- end }}
