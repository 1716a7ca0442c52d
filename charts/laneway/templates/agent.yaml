{{- $kubelet := clean .Values.agent.kubeletDir -}}
{{- $device := .Values.agent.deviceResource -}}
{{- $surge := include "laneway.surge" . -}}
{{- $controlPort := .Values.agent.controlPort | default 7470 -}}
{{- $healthPort := include "laneway.healthPort" . -}}
{{- $resources := deepCopy .Values.agent.resources -}}
{{- if eq (toString (dig "requests" "cpu" "" $resources)) "auto" }}{{ $_ := set $resources.requests "cpu" (include "laneway.agentCpu" .) }}{{ end -}}
{{- with $device }}{{ $_ := mergeOverwrite $resources (dict "limits" (dict . 1)) }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laneway-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
  {{- with .Values.agent.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if hasKey .Values.agent "revisionHistoryLimit" }}
  revisionHistoryLimit: {{ .Values.agent.revisionHistoryLimit }}
  {{- end }}
  selector:
    matchLabels: {{- include "laneway.selector" "agent" | nindent 6 }}
  updateStrategy:
    {{- $nodes := toJson (.Values.agent.maxUnavailable | default "10%") }}
    {{- if .Values.agent.updateStrategy }}
    {{- $asked := dig "rollingUpdate" "maxSurge" 0 .Values.agent.updateStrategy | toString }}
    {{- if not (or $surge (has $asked (list "0" "0%"))) }}
    {{- fail "agent.updateStrategy has a maxSurge, so agent.surge must be true: otherwise the new pod waits for the old one's ports" }}
    {{- end }}
    {{- toYaml .Values.agent.updateStrategy | nindent 4 }}
    {{- else if $surge }}
    # The new agent gets ready beside the old, and takes the node's lock when that has ended.
    rollingUpdate: {maxSurge: {{ $nodes }}, maxUnavailable: 0}
    {{- else }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $nodes }}}
    {{- end }}
  template:
    metadata: {{- include "laneway.podMetadata" (list . "agent") | nindent 6 }}
    spec:
      serviceAccountName: laneway-agent
      {{- include "laneway.placement" (list . .Values.agent) | nindent 6 }}
      # A RoCE port's GIDs are the addresses of the node's own interfaces.
      hostNetwork: true
      {{- with .Values.agent.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "laneway.image" . | nindent 10 }}
          command: [laneway-agent]
          args:
            - {{ printf "--kubelet-dir=%s" $kubelet | quote }}
            - --tcp-port={{ .Values.agent.tcpPort }}
            - {{ include "laneway.healthFlag" (list . .Values.agent.bindAddress $healthPort) }}
            {{- with .Values.agent.workerCpus }}
            - --worker-cpus={{ join "," . }}
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            {{- include "laneway.env" . | nindent 12 }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: LANEWAY_CONTROL_PORT, value: {{ $controlPort | quote }}}
            {{- if $surge }}
            - {name: LANEWAY_PROBE_SOCKET, value: /run/laneway-agent/probe.sock}
            {{- end }}
            {{- with .Values.agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- /* A declared port would keep the new pod off a node that still has the old one. */}}
          {{- if not $surge }}
          ports:
            - {name: lanes, containerPort: {{ .Values.agent.tcpPort }}}
            - {name: health, containerPort: {{ $healthPort }}}
          {{- end }}
          {{- /* Status 2 is from an older agent, which has no --probe. It waits for the lock all the same. */}}
          # A restart breaks every lane of the node, so only a long silence leads to one.
          livenessProbe:
            {{- if $surge }}
            exec: {command: [sh, -c, "laneway-agent --probe=live || [ $? = 2 ]"]}
            {{- else }}
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ $healthPort }}}
            {{- end }}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- if $surge }}
            exec: {command: [sh, -c, "laneway-agent --probe=ready || [ $? = 2 ]"]}
            {{- else }}
            httpGet: {host: 127.0.0.1, path: /readyz, port: {{ $healthPort }}}
            {{- end }}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{- toYaml $resources | nindent 12 }}
          # The default path would make a file in the node's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "laneway.overlay" (list (include "laneway.agentContainer" .) .Values.agent.securityContext) | nindent 12 }}
          # The kubelet and the agent name paths to each other, so both must see them at the same place.
          volumeMounts:
            {{- if not $device }}
            - {name: devices, mountPath: /dev}
            {{- end }}
            {{- if $surge }}
            - {name: probe, mountPath: /run/laneway-agent}
            {{- end }}
            - {name: plugin, mountPath: {{ printf "%s/plugins/laneway.dev" $kubelet | quote }}}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            # Without propagation this mount would hold on to other pods' volumes after the kubelet unmounts them.
            - {name: pods, mountPath: {{ printf "%s/pods" $kubelet | quote }}, mountPropagation: HostToContainer}
            {{- with .Values.agent.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if not $device }}
        # For /dev/infiniband, which is absent until the driver loads and is made anew when it reloads.
        - name: devices
          hostPath: {path: /dev, type: Directory}
        {{- end }}
        {{- if $surge }}
        - {name: probe, emptyDir: {}}
        {{- end }}
        - name: plugin
          hostPath: {path: {{ printf "%s/plugins/laneway.dev" $kubelet | quote }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
        - name: pods
          hostPath: {path: {{ printf "%s/pods" $kubelet | quote }}, type: Directory}
        {{- with .Values.agent.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
