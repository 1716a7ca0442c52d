# Generated from crds/src by: UPDATE_CRDS=1 cargo test --release -p laneway-crds generated
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: transports.laneway.dev
spec:
  group: laneway.dev
  names:
    categories:
    - laneway
    kind: Transport
    plural: transports
    singular: transport
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.epoch
      name: Epoch
      type: integer
    - jsonPath: .status.readyMembers
      name: Members
      type: integer
    - jsonPath: .status.lanes
      name: Lanes
      type: integer
    - jsonPath: .status.readyLanes
      name: Up
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'One job''s RDMA connections: its roles, who talks to whom, lane geometry and fabric settings.'
        properties:
          spec:
            description: The roles of a job, who talks to whom, and the lanes between them.
            properties:
              fabric:
                default:
                  ackTimeout: 14
                  devices: {}
                  flowLabel: 0
                  hopLimit: 64
                  memoryWindows: Auto
                  mode: Auto
                  providers:
                  - Verbs
                  rails: Nearest
                  relaxedOrdering: Auto
                  retryCount: 6
                  serviceLevel: 0
                  trafficClass: 0
                description: What carries the lanes, and how.
                properties:
                  ackTimeout:
                    default: 14
                    description: The device waits 4.096 microseconds x 2^ackTimeout for an acknowledgement before it sends again.
                    format: int32
                    maximum: 31.0
                    minimum: 1.0
                    type: integer
                  devices:
                    default: {}
                    description: Narrows the ports that may be used. A port must match every list that is given.
                    properties:
                      interfaces:
                        description: The port's address must be on one of these network interfaces.
                        items:
                          maxLength: 64
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                      names:
                        description: The port must have one of these names, such as mlx5_0 or mlx5_0:1. ^mlx5_5 excludes, and a ^ on the first name applies to all. Names often differ between nodes.
                        items:
                          maxLength: 64
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                      pciAddresses:
                        description: The device must be at one of these PCI addresses, such as 0000:5e:00.0.
                        items:
                          maxLength: 64
                          minLength: 1
                          type: string
                        maxItems: 32
                        type: array
                      subnets:
                        description: The port's address must be in one of these, such as 192.0.2.0/24.
                        items:
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a subnet, such as 192.0.2.0/24
                            rule: isCIDR(self)
                        maxItems: 32
                        type: array
                    type: object
                  flowLabel:
                    default: 0
                    description: Each lane and generation derives a flow label of its own from this. With 0 the driver chooses.
                    format: int32
                    maximum: 1048575.0
                    minimum: 0.0
                    type: integer
                  hopLimit:
                    default: 64
                    description: The hop limit of routed packets. On RoCE v2 the kernel uses its route's TTL instead.
                    format: int32
                    maximum: 255.0
                    minimum: 1.0
                    type: integer
                  memoryWindows:
                    default: Auto
                    description: Whether exports are granted through type 2 memory windows. Auto uses them where the device has them.
                    enum:
                    - Auto
                    - Disabled
                    - Required
                    type: string
                  mode:
                    default: Auto
                    description: The kind of RDMA. Auto takes InfiniBand or RoCE v2 as the port offers, and RoCE v1 last.
                    enum:
                    - Auto
                    - InfiniBand
                    - RoCEv1
                    - RoCEv2
                    type: string
                  mtu:
                    description: The largest path MTU in bytes. By default, the lower of the two ports'.
                    enum:
                    - 256
                    - 512
                    - 1024
                    - 2048
                    - 4096
                    format: int64
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  pkey:
                    description: The partition key, by value, wherever it is in each port's table. By default, the key at index 0.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                    x-kubernetes-validations:
                    - message: 0x8000 is the membership bit alone, and names no partition
                      rule: self != 32768
                  providers:
                    default:
                    - Verbs
                    description: In order of preference. A lane set uses the first that both its nodes can; one not listed is never used. Local is for two members on one node.
                    items:
                      enum:
                      - Verbs
                      - Tcp
                      - Local
                      type: string
                    maxItems: 3
                    minItems: 1
                    type: array
                    x-kubernetes-list-type: set
                  rails:
                    default: Nearest
                    description: 'How lanes are placed on ports. Nearest: each end uses those closest to what its member is near. SameIndex: end a does so, and end b answers on the same rail. All: lanes are spread over the ports, whatever is near.'
                    enum:
                    - Nearest
                    - SameIndex
                    - All
                    type: string
                  relaxedOrdering:
                    default: Auto
                    description: Whether memory is registered with PCIe relaxed ordering. Auto goes without it where the device refuses.
                    enum:
                    - Auto
                    - Disabled
                    - Required
                    type: string
                  retryCount:
                    default: 6
                    description: How often the device sends again before the lane is dirty. With 7, some devices never give up.
                    format: int32
                    maximum: 7.0
                    minimum: 0.0
                    type: integer
                  serviceLevel:
                    default: 0
                    description: The service level; on RoCE, the VLAN priority. 0 takes the cluster's default.
                    format: int32
                    maximum: 15.0
                    minimum: 0.0
                    type: integer
                  trafficClass:
                    default: 0
                    description: The traffic class of the packets. On RoCE v2 this is DSCP x 4 + ECN. 0 takes the cluster's default.
                    format: int32
                    maximum: 255.0
                    minimum: 0.0
                    type: integer
                type: object
              groupBy:
                description: Keys of pod labels. Members meet only members whose pods have the same values, and ranks and replicas count within such a group. It cannot be changed.
                items:
                  maxLength: 317
                  minLength: 1
                  pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                  type: string
                maxItems: 8
                type: array
              laneRecords:
                description: 'Which lane sets have a LaneSet object: All, the default, or for a large job only the Unhealthy ones, with a LaneSummary for each node. Unhealthy needs replicas on every connected role. A change starts an epoch.'
                enum:
                - All
                - Unhealthy
                type: string
              lanes:
                default: 2
                description: Lanes between each pair of connected members.
                format: int32
                maximum: 16.0
                minimum: 1.0
                type: integer
              requestSlotSize:
                default: 16Ki
                description: Body bytes of a request slot, for calls from the role that names connectsTo. The way back gets 4Ki.
                maxLength: 24
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a size from 64 to 64Mi, such as 4096, 16Ki or 1Mi
                  rule: 'type(self) == int ? self >= 64 && self <= 67108864 : self.matches(''^[0-9.]+([kMG]|[KMG]i|[eE][0-9])?$'') && isQuantity(self) && quantity(self).isGreaterThan(quantity(''63'')) && !quantity(self).isGreaterThan(quantity(''64Mi''))'
              requestTimeout:
                default: 30s
                description: The deadline of an operation that sets none, such as 30s or 1m30s.
                maxLength: 24
                type: string
                x-kubernetes-validations:
                - message: must be a duration from 1ms to 24h, such as 30s or 1m30s
                  rule: self.matches('^(([0-9]+[.]?[0-9]*|[.][0-9]+)(ms|s|m|h))+$') && duration(self) >= duration('1ms') && duration(self) <= duration('24h')
              responseSlotSize:
                default: 64Ki
                description: Body bytes of a response slot, for calls from the role that names connectsTo. The way back gets 4Ki.
                maxLength: 24
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a size from 64 to 64Mi, such as 4096, 16Ki or 1Mi
                  rule: 'type(self) == int ? self >= 64 && self <= 67108864 : self.matches(''^[0-9.]+([kMG]|[KMG]i|[eE][0-9])?$'') && isQuantity(self) && quantity(self).isGreaterThan(quantity(''63'')) && !quantity(self).isGreaterThan(quantity(''64Mi''))'
              roles:
                description: The kinds of process in the job. A pod must match the selector of exactly one.
                items:
                  description: One kind of process in the job.
                  properties:
                    connectsTo:
                      description: The roles that this one calls. Naming the role itself makes a mesh.
                      items:
                        description: A role to call.
                        properties:
                          connect:
                            default: Eager
                            description: 'When lanes are made: Eager, once both members have joined; or OnDemand, at first use and until idle.'
                            enum:
                            - Eager
                            - OnDemand
                            type: string
                          pairing:
                            default: All
                            description: 'Which members are connected: All, or only those with the SameLocalRank.'
                            enum:
                            - All
                            - SameLocalRank
                            type: string
                          role:
                            description: The name of a role of this Transport.
                            maxLength: 63
                            minLength: 1
                            type: string
                        required:
                        - role
                        type: object
                      maxItems: 16
                      type: array
                      x-kubernetes-list-map-keys:
                      - role
                      x-kubernetes-list-type: map
                    indexLabels:
                      description: Pod labels whose values, each times its stride, add up to the pod's index. Without them the index is the StatefulSet's or Indexed Job's own, else the lowest free one.
                      items:
                        description: One term of a pod's index.
                        properties:
                          label:
                            description: The key of a pod label that holds a number.
                            maxLength: 317
                            minLength: 1
                            type: string
                          stride:
                            default: 1
                            description: What that number is multiplied by.
                            format: int32
                            maximum: 1048576.0
                            minimum: 1.0
                            type: integer
                        required:
                        - label
                        type: object
                      maxItems: 4
                      type: array
                      x-kubernetes-list-map-keys:
                      - label
                      x-kubernetes-list-type: map
                    keepRankWhileTerminating:
                      description: A terminating pod keeps its ranks until its processes leave or its grace period ends, and a pod that wants one of them waits. By default that pod takes the rank at once.
                      type: boolean
                    name:
                      description: 'What members call this role: lower-case letters, digits and dashes.'
                      maxLength: 63
                      minLength: 1
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    processesPerPod:
                      default: 1
                      description: Members in each pod. A member's rank is its pod's index x processesPerPod + its local rank.
                      format: int32
                      maximum: 1024.0
                      minimum: 1.0
                      type: integer
                    replicas:
                      description: How many pods to expect. The Transport is Ready only when all their processes are.
                      format: int32
                      maximum: 1048576.0
                      minimum: 0.0
                      type: integer
                    selector:
                      description: The pods of this namespace that take the role. An empty selector matches all of them.
                      properties:
                        matchExpressions:
                          description: Requirements that the pod's labels must all meet.
                          items:
                            description: A requirement on one label.
                            properties:
                              key:
                                description: The label's key.
                                maxLength: 317
                                minLength: 1
                                type: string
                              operator:
                                description: How the label relates to the values.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: The values, for In and NotIn.
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 64
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values; Exists and DoesNotExist take none
                              rule: (self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)
                          maxItems: 16
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          description: Labels that the pod must have, with these values.
                          maxProperties: 16
                          type: object
                      type: object
                  required:
                  - name
                  - selector
                  type: object
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: connectsTo names an unknown role
                  messageExpression: '''connectsTo names an unknown role: %s''.format([self.map(r, has(r.connectsTo), r.connectsTo.map(c, !self.exists(x, x.name == c.role), c.role))])'
                  rule: self.all(r, !has(r.connectsTo) || r.connectsTo.all(c, self.exists(x, x.name == c.role)))
              slotsPerLane:
                default: 8
                description: Calls that may be in flight to one peer, for each lane.
                format: int32
                maximum: 4096.0
                minimum: 1.0
                type: integer
            required:
            - roles
            type: object
            x-kubernetes-validations:
            - fieldPath: .slotsPerLane
              message: lanes x slotsPerLane must be at most 4096
              rule: self.lanes * self.slotsPerLane <= 4096
            - fieldPath: .groupBy
              message: cannot be changed
              rule: 'has(self.groupBy) && size(self.groupBy) > 0 ? has(oldSelf.groupBy) && self.groupBy == oldSelf.groupBy : !has(oldSelf.groupBy) || size(oldSelf.groupBy) == 0'
          status:
            description: What runs, and how much of it is up. Written by the operator.
            properties:
              active:
                description: The last spec that the operator adopted. Agents act on this, so a bad edit disturbs nothing.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                description: Ready, Accepted, Fallback and WithinLimits, and DevicesMatched while it is False.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              configDigest:
                description: SHA-256 over the lanes and slot geometry of this epoch.
                maxLength: 64
                type: string
              epoch:
                description: Counts reconfigurations and restarts.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              fabricDigest:
                description: SHA-256 over the fabric settings of this epoch that both ends must share.
                maxLength: 64
                type: string
              groups:
                description: 'With groupBy: the groups that have a member.'
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              inBand:
                description: The operator follows the generations that agents open, so they may rebuild lanes without it.
                type: boolean
              lanes:
                default: 0
                description: Lanes that the members present should have.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              members:
                default: 0
                description: Members that have joined.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              policy:
                description: The part of the chart's policy that concerns this namespace.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              readyGroups:
                description: 'With groupBy: the groups in which every expected member is Ready, and no LaneSet is missing or has a lane down.'
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              readyLanes:
                default: 0
                description: Lanes that are Ready at both ends.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              readyMembers:
                default: 0
                description: Members that are Ready.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              rebuildRequest:
                description: A hash of the last laneway.dev/rebuild annotation that was acted on.
                maxLength: 16
                type: string
              rebuilds:
                description: The last of those requests.
                items:
                  description: The lanes that fit every field that is given.
                  properties:
                    lane:
                      description: Only the lane at this place in its set.
                      format: int32
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                    laneSet:
                      description: Only lanes of this LaneSet.
                      maxLength: 253
                      type: string
                    node:
                      description: Only lanes with an end on this node.
                      maxLength: 253
                      type: string
                    number:
                      description: The value of status.requestedRebuilds that this request brought.
                      format: int64
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                  required:
                  - number
                  type: object
                maxItems: 16
                type: array
              requestedRebuilds:
                default: 0
                description: Counts the values that the laneway.dev/rebuild annotation has had.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              restartRequest:
                description: A hash of the last laneway.dev/restart annotation that was acted on.
                maxLength: 16
                type: string
            type: object
            x-kubernetes-validations:
            - message: epoch never decreases
              rule: '!has(oldSelf.epoch) || (has(self.epoch) && self.epoch >= oldSelf.epoch)'
        required:
        - spec
        title: Transport
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
