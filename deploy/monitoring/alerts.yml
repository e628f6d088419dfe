groups:
  - name: sluice
    rules:
      - alert: SluiceUnreachable
        expr: up{job="sluice"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No gateway answers a scrape.}

      - alert: SluiceNoReplica
        expr: sluice:replicas_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No replica is up. See the logs of the workers and of Redis.}

      - alert: SluiceRequestsFailing
        expr: |
          sum by (model_name) (rate(sluice:request_failures_total[5m]))
            > 0.05 * sum by (model_name) (rate(vllm:request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than one request fails for each 20 that succeed.}

      - alert: SluiceFailovers
        expr: increase(sluice:failovers_total{reason=~"replica_died|replica_stalled|redis_lost|gateway_stalled"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: Requests were submitted again after a replica or Redis was lost.}

      - alert: SluiceSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in 20 waits over 5 s for its first token.}

      - alert: SluiceQueueBacklog
        expr: |
          sum by (model_name) (vllm:num_requests_waiting)
            > 2 * sum by (model_name) (vllm:num_requests_running)
          unless on (model_name) sluice:paused == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over twice as many requests wait as run. Add a replica.}

      - alert: SluicePreempting
        expr: rate(vllm:num_preemptions_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The KV pool is too small for the load. Lower --max-num-seqs.}

      - alert: SluiceGpuStarved
        expr: rate(sluice:gpu_starved_seconds_total[5m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The device waits for plans. The scheduler or Redis lacks a CPU.}

      - alert: SluiceGateShut
        expr: sluice:gate_open == 0 unless on (model_name) sluice:sleeping == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Only the device tier serves. POST /admin/cache/resume opens the gate.}

      - alert: SluiceTransfersFailing
        expr: rate(sluice:transfers_total{outcome="failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Transfers keep failing. The store may be full or away.}
