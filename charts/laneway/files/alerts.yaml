# Each alert has an entry in docs/runbook.md.
groups:
  - name: laneway
    rules:
      - alert: LanewayNoOperator
        expr: absent(laneway_operator_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No operator leads, so no member can connect and no lane is rebuilt."
      - alert: LanewayAgentLost
        expr: laneway_transport_condition{condition="Ready", reason="AgentLost"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "An agent of transport {{ $labels.namespace }}/{{ $labels.transport }} has stopped renewing its Lease."
      - alert: LanewayLanesDown
        expr: sum by (namespace, transport) (laneway_transport_lanes{state!="Ready"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} lanes of transport {{ $labels.namespace }}/{{ $labels.transport }} are not Ready."
      - alert: LanewayLanesFlapping
        expr: sum by (namespace, transport, node) (changes(laneway_lanes_fenced_total[30m]) > 4)
        labels: {severity: warning}
        annotations:
          summary: "Lanes of transport {{ $labels.namespace }}/{{ $labels.transport }} keep breaking on node {{ $labels.node }}."
      - alert: LanewayProviderFallback
        expr: laneway_transport_condition{condition="Fallback"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some lanes of transport {{ $labels.namespace }}/{{ $labels.transport }} use a slower provider than the first listed."
      - alert: LanewayTransportRefused
        expr: laneway_transport_condition{condition=~"Accepted|WithinLimits"} == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Condition {{ $labels.condition }} of transport {{ $labels.namespace }}/{{ $labels.transport }} is False: {{ $labels.reason }}."
      - alert: LanewayPortLost
        expr: laneway_port_usable == 0 and max_over_time(laneway_port_usable[1h]) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.device }}/{{ $labels.port }} of node {{ $labels.node }} is no longer usable."
      - alert: LanewayPortErrors
        expr: increase(laneway_port_errors_total{counter=~"link_downed|link_error_recovery|local_link_integrity_errors"}[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "Counter {{ $labels.counter }} rises on port {{ $labels.device }}/{{ $labels.port }} of node {{ $labels.node }}."
