# One server and two pullers of laneway-weights. README.md has the commands.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: weights
spec:
  roles:
    - name: server
      selector: {matchLabels: {app: weights-server}}
      replicas: 1
    - name: puller
      selector: {matchLabels: {app: weights-puller}}
      replicas: 2
      connectsTo:
        - role: server
  fabric:
    # RDMA where both nodes have it. Leave Tcp out to get an error in place of a slow pull.
    providers: [Verbs, Tcp]
