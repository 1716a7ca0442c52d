{{- /* RBAC cannot say "only your own node's". These say it, by the node that the kubelet puts in each pod's token. */}}
{{- if .Values.admissionPolicy.enabled }}
{{- range $name, $rule := .Files.Get "files/confinement.yaml" | fromYaml }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: laneway-agent-{{ $name }}
  labels: {{- include "laneway.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ $rule.group }}]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: {{ toJson $rule.resources }}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:laneway-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
  validations:
    - expression: {{ printf "variables.node != '' && (%s)" (trim $rule.allowed) | quote }}
      reason: Forbidden
      messageExpression: >-
        variables.node == '' ? "the agent's token names no node" :
        "the agent of node " + variables.node + " may write only its own node's objects"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: laneway-agent-{{ $name }}
  labels: {{- include "laneway.labels" $ | nindent 4 }}
spec:
  policyName: laneway-agent-{{ $name }}
  validationActions: [Deny]
  {{- if $rule.local }}
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
{{- end }}
