{{/*
Names are fixed: a cluster has one CSI driver of this name, and so one release.
"helm upgrade --reuse-values" takes even the defaults from the older chart, so any value that 0.1.0 lacked may be absent.
*/}}

{{- define "laneway.labels" -}}
app.kubernetes.io/name: laneway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "laneway.selector" -}}
app.kubernetes.io/name: laneway
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "laneway.image" -}}
{{- $image := .Values.image -}}
{{- $tagged := printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion | toString) -}}
image: {{ empty $image.digest | ternary $tagged (printf "%s@%s" $image.repository (toString $image.digest)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes a list of YAML, and a value to lay over it field by field. */}}
{{- define "laneway.overlay" -}}
{{ mergeOverwrite (index . 0 | fromYaml) (index . 1 | default dict | deepCopy) | toYaml }}
{{- end }}

{{/* The labels and annotations of a daemon's pods. Takes a list of the root context and the component's name. */}}
{{- define "laneway.podMetadata" -}}
{{- $all := (index . 0).Values -}}
{{- $values := get $all (index . 1) -}}
{{- $selector := include "laneway.selector" (index . 1) | fromYaml -}}
labels: {{- merge $selector ($values.podLabels | default dict) ($all.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The fields that the pods share. Takes a list of the root context and the component's values. */}}
{{- define "laneway.placement" -}}
{{- $values := index . 1 -}}
nodeSelector: {{- toYaml (merge (dict) $values.nodeSelector (dict "kubernetes.io/os" "linux")) | nindent 2 }}
{{- $tolerations := $values.tolerations | default list }}
{{- if eq (include "laneway.nodeDuties" (index . 0)) "taint" }}
{{- /* Only the daemons can lift it. */}}
{{- $tolerations = append $tolerations (dict "key" "laneway.dev/rdma-not-ready" "operator" "Exists") }}
{{- end }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with (index . 0).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of the root context, the address and the port. */}}
{{- define "laneway.healthFlag" -}}
{{- $host := index . 1 -}}
{{- if eq $host "auto" -}}
{{- $families := dig "spec" "ipFamilies" list (lookup "v1" "Service" "default" "kubernetes") -}}
{{- $host = has "IPv6" $families | ternary "::" "0.0.0.0" -}}
{{- end -}}
{{ printf "--health-address=%s:%d" (ternary (printf "[%s]" $host) $host (contains ":" $host)) (int (index . 2)) | quote }}
{{- end }}

{{/* With "auto", the port of the agents that are installed, since firewalls and scrapers know that one. */}}
{{- define "laneway.healthPort" -}}
{{- $port := .Values.agent.healthPort -}}
{{- if eq (toString $port) "auto" -}}
{{- $port = 7469 -}}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace "laneway-agent" -}}
{{- range dig "spec" "template" "spec" "containers" list $installed -}}
{{- range .args -}}
{{- if hasPrefix "--health-address=" . }}{{ $port = splitList ":" . | last }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ int $port }}
{{- end }}

{{/* The request "auto". A higher one in an upgrade could evict a job's pod, and one above a limit would be refused. */}}
{{- define "laneway.agentCpu" -}}
{{- $cpu := empty (.Values.agent.resources.limits | default dict).cpu | ternary "500m" "100m" -}}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace "laneway-agent" -}}
{{- range dig "spec" "template" "spec" "containers" list $installed -}}
{{- if and (eq .name "agent") (eq $cpu "500m") }}{{ $cpu = dig "resources" "requests" "cpu" "100m" . }}{{ end -}}
{{- end -}}
{{ $cpu }}
{{- end }}

{{/* What the operator does about Nodes: cordons, label or taint. Each includes those before it. */}}
{{- define "laneway.nodeDuties" -}}
{{- $nodes := .Values.nodes | default dict -}}
{{- if ne (toString $nodes.label) "false" }}{{ empty $nodes.taint | ternary "label" "taint" }}
{{- else if $nodes.taint }}{{ fail "nodes.taint needs nodes.label" }}
{{- else }}cordons{{ end -}}
{{- end }}

{{/* Not empty on OpenShift. */}}
{{- define "laneway.openshift" -}}
{{- $value := .Values.openshift -}}
{{- if ternary $value (.Capabilities.APIVersions.Has "security.openshift.io/v1") (kindIs "bool" $value) }}true{{ end -}}
{{- end }}

{{/* For a pod that needs no rights. OpenShift picks its user, and refuses any other. */}}
{{- define "laneway.restrictedPod" -}}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- if not (include "laneway.openshift" .) }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
{{- end }}

{{- define "laneway.restrictedContainer" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "laneway.agentContainer" -}}
runAsUser: 0
runAsGroup: 0
readOnlyRootFilesystem: true
{{- if .Values.agent.deviceResource }}
privileged: false
allowPrivilegeEscalation: false
seccompProfile: {type: RuntimeDefault}
# Registered memory is locked, and a pod may leave files in its volume.
capabilities: {drop: [ALL], add: [IPC_LOCK, DAC_OVERRIDE]}
{{- else }}
# Only a privileged container may open a device that no device plugin gave it.
privileged: true
{{- end }}
{{- if include "laneway.openshift" . }}
# The usual type may not write to the kubelet's directories.
seLinuxOptions: {type: spc_t}
{{- end }}
{{- end }}

{{- define "laneway.env" -}}
- name: RUST_LOG
  value: {{ .Values.logLevel | quote }}
- name: LANEWAY_LOG_FORMAT
  value: {{ .Values.logFormat | quote }}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- end }}

{{/* A ServiceAccount, bound to the ClusterRole and the Role of its name. Takes a list of the root context and the component's name. */}}
{{- define "laneway.account" -}}
{{- $root := index . 0 -}}
{{- $name := printf "laneway-%s" (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "laneway.labels" $root | nindent 4 }}
  {{- with (get $root.Values (index . 1)).serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: {{ $name }}
  {{- if eq . "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "laneway.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}

{{/* Not empty if a new agent starts beside the old. A device plugin may have no second device to give. */}}
{{- define "laneway.surge" -}}
{{- $surge := .Values.agent.surge -}}
{{- if ternary $surge (not .Values.agent.deviceResource) (kindIs "bool" $surge) }}true{{ end -}}
{{- end }}
