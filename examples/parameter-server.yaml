# An embedding store in two shards, and a job of two loaders that check every value they read.
# The pods need no device, no capability and no Service. Replace the image with the one you pushed.
#
#   kubectl apply -f examples/parameter-server.yaml
#   kubectl get lanes
#   kubectl logs job/trainer
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: embeddings
spec:
  roles:
    - name: ps
      selector: {matchLabels: {app: ps}}
      replicas: 2
    - name: trainer
      selector: {matchLabels: {app: trainer}}
      replicas: 2
      connectsTo:
        - role: ps
  fabric:
    # RDMA where both nodes have it. Leave Tcp out to get an error in place of a slow job.
    providers: [Verbs, Tcp]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps
spec:
  serviceName: ps
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ps}
  template:
    metadata:
      labels: {app: ps}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      # On different nodes where possible, so that the lanes cross the network.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: ps}}
      containers:
        - name: ps
          image: localhost/laneway:0.1.0
          command: [laneway-ps, serve, --transport=embeddings, --shards=2]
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
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A wrong value must fail the job, not be tried again.
  backoffLimit: 0
  template:
    metadata:
      labels: {app: trainer}
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      # On different nodes where possible, so that the lanes cross the network.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: trainer}}
      containers:
        - name: trainer
          image: localhost/laneway:0.1.0
          command: [laneway-ps, load, --transport=embeddings, --shards=2, --duration=10s]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: laneway, mountPath: /run/laneway, readOnly: true}
      volumes:
        - name: laneway
          csi: {driver: laneway.dev}
