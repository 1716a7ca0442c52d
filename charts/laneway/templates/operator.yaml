apiVersion: apps/v1
kind: Deployment
metadata:
  name: laneway-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
  {{- with .Values.operator.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if hasKey .Values.operator "revisionHistoryLimit" }}
  revisionHistoryLimit: {{ .Values.operator.revisionHistoryLimit }}
  {{- end }}
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "laneway.selector" "operator" | nindent 6 }}
  {{- with .Values.operator.updateStrategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata: {{- include "laneway.podMetadata" (list . "operator") | nindent 6 }}
    spec:
      serviceAccountName: laneway-operator
      {{- include "laneway.placement" (list . .Values.operator) | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.operator.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "laneway.selector" "operator" | nindent 14 }}
        {{- end }}
      securityContext:
        {{- include "laneway.overlay" (list (include "laneway.restrictedPod" .) .Values.operator.podSecurityContext) | nindent 8 }}
      containers:
        - name: operator
          {{- include "laneway.image" . | nindent 10 }}
          command: [laneway-operator]
          args:
            - {{ include "laneway.healthFlag" (list . .Values.operator.bindAddress 8080) }}
            {{- range .Values.operator.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            {{- include "laneway.env" . | nindent 12 }}
            - name: LANEWAY_POLICY
              value: {{ toJson .Values.policy | quote }}
            - {name: LANEWAY_NODES, value: {{ include "laneway.nodeDuties" . }}}
            {{- with .Values.operator.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "laneway.overlay" (list (include "laneway.restrictedContainer" .) .Values.operator.securityContext) | nindent 12 }}
          {{- with .Values.operator.extraVolumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with .Values.operator.extraVolumes }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
