{{- /* RBAC cannot say "only these fields". */}}
{{- if .Values.admissionPolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: laneway-operator-nodes
  labels: {{- include "laneway.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
      - {apiGroups: [laneway.dev], apiVersions: ["*"], operations: [UPDATE, DELETE], resources: [fabricnodes]}
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:laneway-operator'
  variables:
    - {name: both, expression: "[dyn(object), dyn(oldObject)]"}
    - {name: isNode, expression: request.resource.resource == 'nodes'}
  validations:
    - expression: >-
        request.operation == 'UPDATE' && variables.both.all(it,
        it.metadata.?annotations == variables.both[0].metadata.?annotations &&
        it.metadata.?finalizers == variables.both[0].metadata.?finalizers &&
        (!variables.isNode || it.metadata.?ownerReferences == variables.both[0].metadata.?ownerReferences) &&
        it.metadata.?labels.orValue({}).all(key, key == 'laneway.dev/rdma-ready' ||
        variables.both[0].metadata.?labels[?key] == variables.both[1].metadata.?labels[?key]) &&
        it.spec.all(key, key == 'taints' || variables.both[0].spec[?key] == variables.both[1].spec[?key]) &&
        it.spec.?taints.orValue([]).filter(taint, taint.key != 'laneway.dev/rdma-not-ready' || taint.effect != 'NoSchedule') ==
        variables.both[0].spec.?taints.orValue([]).filter(taint, taint.key != 'laneway.dev/rdma-not-ready' || taint.effect != 'NoSchedule'))
      reason: Forbidden
      message: the operator may change only its own label and taint on a Node, and the owners of a FabricNode
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: laneway-operator-nodes
  labels: {{- include "laneway.labels" . | nindent 4 }}
spec:
  policyName: laneway-operator-nodes
  validationActions: [Deny]
{{- end }}
