image:
  # No image is published. Build one with "make image", push it, and name it here.
  repository: localhost/laneway
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# What both daemons log, in the syntax of RUST_LOG.
logLevel: info

operator:
  # One replica leads; any others stand by.
  replicas: 1
  # Where the probes reach it. Use "::" if pods have only IPv6 addresses.
  bindAddress: 0.0.0.0
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  # No lane is rebuilt without an operator, so it leaves a lost node after 10 s and not the usual 5 minutes.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}

agent:
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Other agents connect to this port of the node's IP address for Tcp lanes.
  tcpPort: 7471
  # The probes use this port of the node's loopback address.
  healthPort: 7472
  # Further flags of laneway-agent, such as --workers=4.
  extraArgs: []
  # The agent is on the data path: a CPU limit would show as latency.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # A pod can mount the laneway volume only on a node that runs an agent.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # GKE admits this class outside kube-system only with a ResourceQuota; see docs/install.md.
  priorityClassName: system-node-critical
