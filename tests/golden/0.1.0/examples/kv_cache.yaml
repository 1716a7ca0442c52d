# One prefill and one decode worker, both kv_cache.py. README.md has the commands.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: kv-cache
spec:
  roles:
    - name: prefill
      selector: {matchLabels: {app: kv-cache-prefill}}
      replicas: 1
    - name: decode
      selector: {matchLabels: {app: kv-cache-decode}}
      replicas: 1
      connectsTo:
        - role: prefill
  fabric:
    providers: [Verbs, Tcp]
