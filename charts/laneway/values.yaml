image:
  # No image is published. Build one with "make image", push it, and name it here.
  repository: localhost/laneway
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Added to every object of the chart, and to the pods.
commonLabels: {}

# With false, apply the CRDs yourself before each install or upgrade. See docs/install.md.
crds:
  enabled: true

# Fits the pods to OpenShift's security context constraints. "auto" does so where the cluster has their API.
openshift: auto

# What both daemons log, in the syntax of RUST_LOG.
logLevel: info
# text, or json for one object a line.
logFormat: text

# What each namespace may use. What is left out is not limited, and an entry of "namespaces" overrides "default"
# field by field. See docs/security.md.
policy:
  default: {}
    # pinnedMemory: 64Gi        # on each node
    # queuePairs: 4096          # on each node
    # laneSets: 5000
    # devices: {subnets: [192.0.2.0/24]}
    # partitionKeys: [32770]
    # trafficClasses: [0, 104]
    # serviceLevels: [0]
    # For a Transport that leaves its own at 0. On RoCE, name the class that the switches keep lossless.
    # defaultTrafficClass: 104
    # defaultServiceLevel: 0
  namespaces: {}

# Confines each agent to its own node's objects, and the operator to its own label and taint on Nodes.
admissionPolicy:
  enabled: true

# What the operator keeps on each Node that has an agent. With both false, it has no right to change a Node.
nodes:
  # laneway.dev/rdma-ready, which is "true" while the agent is alive and has a usable port.
  label: true
  # laneway.dev/rdma-not-ready:NoSchedule, on a node that has RDMA which is not ready. It needs the label.
  # The pods that bring RDMA up, such as a driver's, must tolerate it.
  taint: false

# Has the API server queue the daemons' requests by the job's namespace, and their Leases with the kubelets'.
flowSchemas:
  enabled: true

# The first two need the Prometheus Operator's CRDs. The dashboard is a ConfigMap for Grafana's sidecar.
monitoring:
  podMonitor: {enabled: false, labels: {}, interval: 30s}
  alerts: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

operator:
  # One replica leads; any others stand by.
  replicas: 2
  # Where the probes and Prometheus reach it: 0.0.0.0 or "::". "auto" follows the cluster's "kubernetes" Service.
  bindAddress: auto
  # It takes minAvailable or maxUnavailable. With neither, one replica may be evicted at a time.
  podDisruptionBudget: {enabled: true}
  # The Deployment's strategy.
  updateStrategy: {}
  # Empty spreads the replicas over nodes where it can.
  topologySpreadConstraints: []
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  # No job starts without an operator, so it leaves a lost node after 10 s and not the usual 5 minutes.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  priorityClassName: ""
  affinity: {}
  # Of the Deployment, of its pods, and of its ServiceAccount.
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}
  # Laid over the chart's own settings for the pod and for its container, field by field.
  podSecurityContext: {}
  securityContext: {}
  revisionHistoryLimit: 10

agent:
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Other agents connect to this port of the node's IP address for Tcp lanes.
  tcpPort: 7471
  # Other agents connect to this port to repair lanes without the API server.
  controlPort: 7470
  # /metrics uses this port of the node, and without surge the probes too.
  # "auto" is the port that the installed agents have, and 7469 in a new install.
  healthPort: auto
  # In an upgrade, start each node's new agent before the old one ends. "auto" does so unless deviceResource is set.
  surge: auto
  # How many nodes are upgraded at once: a number, or a share.
  maxUnavailable: 10%
  # The DaemonSet's own, in place of the one that surge and maxUnavailable give.
  updateStrategy: {}
  # As the operator's. With 127.0.0.1, neither Prometheus nor "laneway top" can reach the metrics.
  bindAddress: auto
  # A device plugin's resource, such as rdma/hca_shared_devices_a. With one, the agent is not privileged.
  deviceResource: ""
  # Pins one worker to each of these processors. Empty means one for four cores, unpinned.
  workerCpus: []
  # Further flags of laneway-agent, such as --workers=4.
  extraArgs: []
  # Added to the agent's container and pod, such as for a vendor's verbs provider from the node.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # The agent is on the data path: a CPU limit would show as latency.
  # A request of "auto" is that of the installed agents, and 500m in a new install. Give each busy worker a core.
  resources:
    requests: {cpu: auto, memory: 128Mi}
  # A pod can mount the laneway volume only on a node that runs an agent.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # GKE admits this class outside kube-system only with a ResourceQuota; see docs/install.md.
  priorityClassName: system-node-critical
  affinity: {}
  # Of the DaemonSet, of its pods, and of its ServiceAccount.
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}
  # Laid over the chart's own settings for the pod and for its container, field by field.
  podSecurityContext: {}
  securityContext: {}
  revisionHistoryLimit: 10
