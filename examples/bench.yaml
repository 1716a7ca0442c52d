# Two pods for `laneway bench`, on two nodes. Replace the image with the one you pushed. docs/cli.md explains the table.
#
#   kubectl apply -f examples/bench.yaml
#   kubectl exec -it bench-client-0 -- laneway bench --transport bench --peer server
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: bench
spec:
  roles:
    - name: server
      selector: {matchLabels: {app: bench-server}}
      replicas: 1
    - name: client
      selector: {matchLabels: {app: bench-client}}
      replicas: 1
      connectsTo:
        - role: server
  fabric:
    # RDMA where both nodes have it. Leave Tcp out to be sure of measuring RDMA.
    providers: [Verbs, Tcp]
    # Compare with Disabled. Auto would go without it on a device that refuses, and show no difference.
    relaxedOrdering: Required
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bench-server
spec:
  serviceName: bench-server
  replicas: 1
  selector:
    matchLabels: {app: bench-server}
  template:
    metadata:
      labels: {app: bench-server}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      # On different nodes, or the figures would not be the network's.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: bench-client}}
      containers:
        - name: server
          image: localhost/laneway:0.1.0
          command: [laneway, bench, --transport=bench, --serve]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: laneway, mountPath: /run/laneway, readOnly: true}
      volumes:
        - name: laneway
          csi: {driver: laneway.dev}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bench-client
spec:
  serviceName: bench-client
  replicas: 1
  selector:
    matchLabels: {app: bench-client}
  template:
    metadata:
      labels: {app: bench-client}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      # On different nodes, or the figures would not be the network's.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: bench-server}}
      containers:
        - name: client
          image: localhost/laneway:0.1.0
          command: [sleep, infinity]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: laneway, mountPath: /run/laneway, readOnly: true}
      volumes:
        - name: laneway
          csi: {driver: laneway.dev}
