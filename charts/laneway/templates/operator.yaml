apiVersion: apps/v1
kind: Deployment
metadata:
  name: laneway-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laneway.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "laneway.selector" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "laneway.selector" "operator" | nindent 8 }}
    spec:
      serviceAccountName: laneway-operator
      {{- include "laneway.placement" (list . .Values.operator) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "laneway.selector" "operator" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          {{- include "laneway.image" . | nindent 10 }}
          command: [laneway-operator]
          args:
            - {{ include "laneway.healthFlag" (list .Values.operator.bindAddress 8080) }}
          env:
            {{- include "laneway.env" . | nindent 12 }}
            - name: LANEWAY_POLICY
              value: {{ toJson .Values.policy | quote }}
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
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
