{{ include "laneway.account" (list . "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: laneway-operator
  labels: {{- include "laneway.labels" . | nindent 4 }}
rules:
  - apiGroups: [laneway.dev]
    resources: [transports]
    verbs: [get, list, watch]
  # It patches only the owners, so that a FabricNode with settings outlives its Node. An API server that
  # enforces the rights to owners asks for delete for that, which the admission policy then denies.
  - apiGroups: [laneway.dev]
    resources: [fabricnodes]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch{{ if ne (include "laneway.nodeDuties" .) "cordons" }}, patch{{ end }}]
  - apiGroups: [laneway.dev]
    resources: [transports/status, lanesets/status]
    verbs: [update]
  - apiGroups: [laneway.dev]
    resources: [transportmembers]
    verbs: [get, list, watch, update, delete]
  # Before a rank passes to another node, it checks that the holder's pod has ended.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [laneway.dev]
    resources: [lanesummaries]
    verbs: [list, watch, delete]
  - apiGroups: [laneway.dev]
    resources: [lanesets]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: laneway-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
rules:
  # It lists the agents' Leases, and creates its own for leader election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [laneway-operator]
    verbs: [get, update]
