# Each worker process of vLLM is one member. With no replicas, either side may be scaled at any time.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: kv
spec:
  roles:
    - name: prefill
      selector: {matchLabels: {app: vllm-prefill}}
      processesPerPod: 8  # at least the GPUs of a pod
    - name: decode
      selector: {matchLabels: {app: vllm-decode}}
      processesPerPod: 8
      connectsTo:
        - role: prefill
  fabric:
    # On Tcp, GPU memory also needs LANEWAY_STAGING=1.
    providers: [Verbs, Tcp]
