{{ include "laneway.account" (list . "laneway-operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: laneway-operator
  labels: {{- include "laneway.labels" . | nindent 4 }}
rules:
  - apiGroups: [laneway.dev]
    resources: [transports, fabricnodes]
    verbs: [get, list, watch]
  - apiGroups: [laneway.dev]
    resources: [transports/status, lanesets/status]
    verbs: [update, patch]
  - apiGroups: [laneway.dev]
    resources: [transportmembers]
    verbs: [get, list, watch, delete]
  - apiGroups: [laneway.dev]
    resources: [lanesets]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: laneway-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
rules:
  # Its own Lease, for leader election, and the agents' Leases, which it only reads.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
