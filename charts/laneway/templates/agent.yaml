{{- $kubelet := clean .Values.agent.kubeletDir -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laneway-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "laneway.selector" "agent" | nindent 6 }}
  updateStrategy:
    # One agent runs per node, so the old one has to go first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{- include "laneway.selector" "agent" | nindent 8 }}
    spec:
      serviceAccountName: laneway-agent
      {{- include "laneway.placement" (list . .Values.agent) | nindent 6 }}
      {{- with .Values.agent.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      # A RoCE port's GIDs are the addresses of the node's own interfaces.
      hostNetwork: true
      containers:
        - name: agent
          {{- include "laneway.image" . | nindent 10 }}
          command: [laneway-agent]
          args:
            - {{ printf "--kubelet-dir=%s" $kubelet | quote }}
            - --tcp-port={{ .Values.agent.tcpPort }}
            - --health-address=127.0.0.1:{{ .Values.agent.healthPort }}
            {{- range .Values.agent.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            {{- include "laneway.env" . | nindent 12 }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: lanes, containerPort: {{ .Values.agent.tcpPort }}}
          # A restart breaks every lane of the node, so only a long silence leads to one.
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ .Values.agent.healthPort }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: {{ .Values.agent.healthPort }}}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          # The default path would make a file in the node's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            # Only a privileged container may open a device that no device plugin gave it.
            privileged: true
            # Registered memory is locked, and this lifts the memlock limit.
            capabilities: {add: [IPC_LOCK]}
            readOnlyRootFilesystem: true
          # The kubelet and the agent name paths to each other, so both must see them at the same place.
          volumeMounts:
            - {name: devices, mountPath: /dev}
            - {name: plugin, mountPath: {{ printf "%s/plugins/laneway.dev" $kubelet | quote }}}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            # Without propagation this mount would hold on to other pods' volumes after the kubelet unmounts them.
            - {name: pods, mountPath: {{ printf "%s/pods" $kubelet | quote }}, mountPropagation: HostToContainer}
      volumes:
        # For /dev/infiniband, which is absent until the driver loads and is made anew when it reloads.
        - name: devices
          hostPath: {path: /dev, type: Directory}
        - name: plugin
          hostPath: {path: {{ printf "%s/plugins/laneway.dev" $kubelet | quote }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
        - name: pods
          hostPath: {path: {{ printf "%s/pods" $kubelet | quote }}, type: Directory}
