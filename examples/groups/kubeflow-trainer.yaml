# A TrainJob of two pods with two processes each. Every TrainJob that uses this runtime shares the Transport.
# Replace the image with one that has PyTorch, Laneway's wheel and a program that calls laneway.join("trainer").
apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata:
  name: trainer
spec:
  # Each TrainJob runs as a JobSet, and it is JobSet that labels the pods.
  groupBy:
    - jobset.sigs.k8s.io/jobset-uid
    - jobset.sigs.k8s.io/restart-attempt
  roles:
    # The pods are one Indexed Job and torchrun sets LOCAL_RANK, so a member's rank is torchrun's RANK.
    - name: node
      selector: {matchLabels: {app: laneway-torch}}
      replicas: 2  # numNodes; leave it out if the TrainJobs differ in size
      processesPerPod: 2  # numProcPerNode
      connectsTo:
        - role: node
  fabric:
    providers: [Verbs, Tcp]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: laneway-torch
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              # Marks the Job that a TrainJob's `trainer` applies to. Its pods do not get this label.
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 0  # so that a failed pod restarts them all, as a new group
              template:
                metadata:
                  labels: {app: laneway-torch}
                spec:
                  restartPolicy: Never
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 65532
                    seccompProfile: {type: RuntimeDefault}
                  automountServiceAccountToken: false
                  containers:
                    - name: node
                      image: localhost/laneway-torch:0.1.0
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      volumeMounts:
                        - {name: laneway, mountPath: /run/laneway, readOnly: true}
                  volumes:
                    - {name: laneway, csi: {driver: laneway.dev}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: finetune
spec:
  runtimeRef: {kind: TrainingRuntime, name: laneway-torch}
  trainer:
    command: [torchrun, /opt/finetune.py]
    numNodes: 2
    numProcPerNode: 2
