# Three servers and a trainer, all push_weights.py. README.md has the commands.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: push-weights
spec:
  roles:
    - name: server
      selector: {matchLabels: {app: push-weights-server}}
      replicas: 3
    - name: trainer
      selector: {matchLabels: {app: push-weights-trainer}}
      replicas: 1
      connectsTo:
        - role: server
  fabric:
    providers: [Verbs, Tcp]
