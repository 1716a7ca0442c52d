# Two replicas, each a leader that serves embeddings and two workers that check them. Replace the image with the one
# you pushed. The second command starts a rolling update.
#
#   kubectl apply -f examples/groups/leaderworkerset.yaml
#   kubectl patch leaderworkerset store --type=merge \
#     -p '{"spec":{"leaderWorkerTemplate":{"workerTemplate":{"metadata":{"annotations":{"revision":"2"}}}}}}'
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: lws
spec:
  groupBy:
    - leaderworkerset.sigs.k8s.io/group-index
    # An update reuses the group's index, and the new leader can start while the old workers still run.
    - leaderworkerset.sigs.k8s.io/template-revision-hash
  roles:
    # One role for both templates, because the workers' indexes start at 1 and the leader's is 0.
    - name: member
      selector: {matchLabels: {leaderworkerset.sigs.k8s.io/name: store}}
      replicas: 3  # the size of a group, however many groups there are
      # A leader's own pod index is that of its group, so it cannot be the rank.
      indexLabels:
        - label: leaderworkerset.sigs.k8s.io/worker-index
      connectsTo:
        - role: member
  fabric:
    providers: [Verbs, Tcp]
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: store
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    # The extra replica is one more group, so the Transport needs no edit.
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0}
  leaderWorkerTemplate:
    size: 3
    leaderTemplate:
      spec:
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile: {type: RuntimeDefault}
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 5
        containers:
          - name: ps
            image: localhost/laneway:0.1.0
            command: [laneway-ps, serve, --transport=lws, --shards=1]
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: laneway, mountPath: /run/laneway, readOnly: true}
        volumes:
          - {name: laneway, csi: {driver: laneway.dev}}
    workerTemplate:
      spec:
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile: {type: RuntimeDefault}
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 5
        containers:
          - name: loader
            image: localhost/laneway:0.1.0
            # For a year, because a container that exits restarts its whole group.
            command: [laneway-ps, load, --transport=lws, --role=member, --shards=1, --duration=8760h]
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: laneway, mountPath: /run/laneway, readOnly: true}
        volumes:
          - {name: laneway, csi: {driver: laneway.dev}}
