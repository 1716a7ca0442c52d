apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: grouped
spec:
  groupBy: [example.com/attempt, revision]
  roles:
    - name: ps
      selector: {matchLabels: {app: ps}}
      replicas: 1
      keepRankWhileTerminating: true
    - name: trainer
      selector: {matchLabels: {app: trainer}}
      replicas: 1
      connectsTo:
        - role: ps
  fabric:
    providers: [Tcp]
