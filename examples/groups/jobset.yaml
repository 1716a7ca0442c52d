# Two shards and a loader, which all start again if one fails. Replace the image with the one you pushed.
# Deleting a shard while the loader runs starts the next attempt.
#
#   kubectl apply -f examples/groups/jobset.yaml
#   kubectl delete pod -l jobset.sigs.k8s.io/jobset-name=train,jobset.sigs.k8s.io/job-global-index=0
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: jobset
spec:
  groupBy:
    # A JobSet that is deleted and applied again counts its attempts from 0 again.
    - jobset.sigs.k8s.io/jobset-uid
    # Each Job is replaced on its own, so a new loader could otherwise find a shard of the last attempt.
    - jobset.sigs.k8s.io/restart-attempt
  roles:
    - name: ps
      selector:
        matchLabels: {jobset.sigs.k8s.io/jobset-name: train, jobset.sigs.k8s.io/replicatedjob-name: ps}
      replicas: 2
      # Each Job here has one pod. docs/jobs.md has the labels for Jobs of several.
      indexLabels:
        - label: jobset.sigs.k8s.io/job-index
    - name: trainer
      selector:
        matchLabels: {jobset.sigs.k8s.io/jobset-name: train, jobset.sigs.k8s.io/replicatedjob-name: trainer}
      replicas: 1
      indexLabels:
        - label: jobset.sigs.k8s.io/job-index
      connectsTo:
        - role: ps
  fabric:
    providers: [Verbs, Tcp]
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy: {maxRestarts: 3}
  # The shards serve until they are stopped.
  successPolicy: {operator: All, targetReplicatedJobs: [trainer]}
  replicatedJobs:
    - name: ps
      replicas: 2
      template:
        spec:
          completions: 1
          parallelism: 1
          backoffLimit: 0  # so that a failed pod restarts the JobSet, not only itself
          template:
            spec:
              restartPolicy: Never
              securityContext:
                runAsNonRoot: true
                runAsUser: 65532
                seccompProfile: {type: RuntimeDefault}
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 5
              containers:
                - name: ps
                  image: localhost/laneway:0.1.0
                  command: [laneway-ps, serve, --transport=jobset, --shards=2]
                  securityContext:
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities: {drop: [ALL]}
                  volumeMounts:
                    - {name: laneway, mountPath: /run/laneway, readOnly: true}
              volumes:
                - {name: laneway, csi: {driver: laneway.dev}}
    - name: trainer
      replicas: 1
      template:
        spec:
          completions: 1
          parallelism: 1
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              securityContext:
                runAsNonRoot: true
                runAsUser: 65532
                seccompProfile: {type: RuntimeDefault}
              automountServiceAccountToken: false
              terminationGracePeriodSeconds: 5
              containers:
                - name: trainer
                  image: localhost/laneway:0.1.0
                  command: [laneway-ps, load, --transport=jobset, --shards=2, --duration=60s]
                  securityContext:
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities: {drop: [ALL]}
                  volumeMounts:
                    - {name: laneway, mountPath: /run/laneway, readOnly: true}
              volumes:
                - {name: laneway, csi: {driver: laneway.dev}}
