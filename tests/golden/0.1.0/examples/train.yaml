# Two shards of laneway-ps, and train.py. README.md has the commands.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: train
spec:
  roles:
    - name: ps
      selector: {matchLabels: {app: train-ps}}
      replicas: 2
    - name: trainer
      selector: {matchLabels: {app: train-trainer}}
      replicas: 1
      connectsTo:
        - role: ps
  fabric:
    providers: [Verbs, Tcp]
