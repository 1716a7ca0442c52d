# A prefill server, a decode server and a router, for transport.yaml. They run under the `restricted` Pod Security level,
# with no RDMA device. Replace the image with the one you pushed; docs/nixl.md has the commands.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm
data:
  LANEWAY_TRANSPORT: kv
  # Where the lanes cannot reach GPU memory, as on Tcp, it is copied through the host. With "0" that is an error.
  LANEWAY_STAGING: "1"
  HOME: /home/vllm
  USER: vllm
  VLLM_NO_USAGE_STATS: "1"
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-prefill
spec:
  selector: {app: vllm-prefill}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  selector:
    matchLabels: {app: vllm-prefill}
  template:
    metadata:
      labels: {app: vllm-prefill}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      enableServiceLinks: false  # vLLM would take the variables of a Service named vllm-... for its own
      containers:
        - name: vllm
          image: localhost/laneway-vllm:0.1.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --port=8000, --kv-transfer-config]
          args:
            - >-
              {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_load_failure_policy": "fail",
              "kv_connector_extra_config": {"backends": ["LANEWAY"]}}
          envFrom: [{configMapRef: {name: vllm}}]
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: laneway, mountPath: /run/laneway, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: laneway, csi: {driver: laneway.dev}}
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-decode
spec:
  selector: {app: vllm-decode}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  selector:
    matchLabels: {app: vllm-decode}
  template:
    metadata:
      labels: {app: vllm-decode}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      enableServiceLinks: false  # vLLM would take the variables of a Service named vllm-... for its own
      containers:
        - name: vllm
          image: localhost/laneway-vllm:0.1.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --port=8000, --kv-transfer-config]
          args:
            - >-
              {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_load_failure_policy": "fail",
              "kv_connector_extra_config": {"backends": ["LANEWAY"]}}
          envFrom: [{configMapRef: {name: vllm}}]
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: laneway, mountPath: /run/laneway, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: laneway, csi: {driver: laneway.dev}}
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-router
spec:
  selector: {app: vllm-router}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-router
spec:
  selector:
    matchLabels: {app: vllm-router}
  template:
    metadata:
      labels: {app: vllm-router}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      enableServiceLinks: false  # vLLM would take the variables of a Service named vllm-... for its own
      containers:
        - name: router
          image: localhost/laneway-vllm:0.1.0
          command: [python3, /opt/router.py, "8000", "http://vllm-prefill:8000", "http://vllm-decode:8000"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
