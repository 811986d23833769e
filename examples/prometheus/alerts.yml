groups:
  - name: neap
    rules:
      - alert: NeapHasNoLeader
        expr: max(neap_leading) == 0 or absent(neap_leading)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No coordinator leads, so nothing new starts. Run `neap doctor` on a server."

      - alert: NeapJournalIsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(neap_journal_append_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The journal is slow to write. Look at the NATS servers' disks."

      - alert: NeapNodesAreOut
        expr: neap_nodes{state=~"silent|unfit"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes are {{ $labels.state }}. `neap nodes` says why."

      - alert: NeapGpusAreUnhealthy
        expr: neap_gpus{state="unhealthy"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} GPUs are out of service. `neap nodes` says why."

      - alert: NeapGpusAreForeign
        expr: neap_gpus{state="foreign"} > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} GPUs are in use outside neap. `neap nodes` names the processes."

      - alert: NeapDriverIsSilent
        expr: neap_agent_driver_answers == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The GPU driver of {{ $labels.instance }} does not answer."

      - alert: NeapGpusIdleWhileJobsWait
        expr: neap_idle_gpus > 0 and on () neap_jobs{state="queued"} > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $value }} GPUs are held without work while jobs wait. `neap nodes --gpus` lists them."

      - alert: NeapJobWaitsLong
        expr: neap_longest_wait_seconds > 2 * 86400
        labels: { severity: info }
        annotations:
          summary: "A job has been queued for over two days. Ask `neap why`."

      - alert: NeapModelHasNoReplica
        expr: neap_gateway_requests_waiting > 0 and neap_gateway_ready_replicas == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "Requests for {{ $labels.model }} find no ready replica. See `neap show {{ $labels.model }}`."

      - alert: NeapModelIsFailing
        expr: >-
          sum by (model) (rate(neap_gateway_replies_total{status="5xx"}[5m]))
          / sum by (model) (rate(neap_gateway_replies_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail."
