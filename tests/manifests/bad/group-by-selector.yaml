# The refusal names: groupBy
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: embeddings
spec:
  groupBy: ["attempt=1"]
  roles:
    - name: ps
      selector: {matchLabels: {app: ps}}
      replicas: 1
    - name: trainer
      selector: {matchLabels: {app: trainer}}
      replicas: 1
      connectsTo:
        - role: ps
  fabric:
    providers: [Tcp]
