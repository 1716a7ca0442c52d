# A RayCluster of a head and two workers. A copy under another name shares the Transport, and meets only its own pods.
# Replace the image with one that has Ray and Laneway's wheel. The driver on the head, and one actor on each worker,
# call laneway.join("ray"); the Transport is Ready once they have.
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: ray
spec:
  groupBy:
    - ray.io/cluster
  roles:
    - name: head
      selector: {matchLabels: {app: laneway-ray, ray.io/node-type: head}}
      replicas: 1
      connectsTo:
        - role: worker
    # Each worker group counts its pods from 0, so each needs a role of its own.
    - name: worker
      selector: {matchLabels: {app: laneway-ray, ray.io/group: workers}}
      replicas: 2  # leave it out if the cluster autoscales
      # For several actors in a pod, set processesPerPod here and LANEWAY_LOCAL_RANK=any in the container.
      indexLabels:
        - label: ray.io/worker-group-replica-index
      connectsTo:
        - role: worker
  fabric:
    providers: [Verbs, Tcp]
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rollout
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # keeps actors that ask for a CPU off the head, whose one rank is the driver's
    template:
      metadata:
        labels: {app: laneway-ray}
      spec:
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          seccompProfile: {type: RuntimeDefault}
        automountServiceAccountToken: false
        containers:
          - name: ray
            image: localhost/laneway-ray:0.1.0
            resources:
              limits: {cpu: 1, memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: laneway, mountPath: /run/laneway, readOnly: true}
        volumes:
          - {name: laneway, csi: {driver: laneway.dev}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      template:
        metadata:
          labels: {app: laneway-ray}
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          automountServiceAccountToken: false
          containers:
            - name: ray
              image: localhost/laneway-ray:0.1.0
              resources:
                limits: {cpu: 1, memory: 2Gi}  # room for one actor with num_cpus=1
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: laneway, mountPath: /run/laneway, readOnly: true}
          volumes:
            - {name: laneway, csi: {driver: laneway.dev}}
