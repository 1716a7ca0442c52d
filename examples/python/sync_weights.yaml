# A trainer and three servers, all sync_weights.py. README.md has the command.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: sync-weights
spec:
  roles:
    - name: trainer
      selector: {matchLabels: {app: sync-weights-trainer}}
      replicas: 1
    - name: server
      selector: {matchLabels: {app: sync-weights-server}}
      replicas: 3
      connectsTo:
        - role: trainer
        - role: server  # so that they relay
  fabric:
    providers: [Verbs, Tcp]
