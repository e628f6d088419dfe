# promtool test rules alerts_test.yml. Each case lists exactly the alerts that fire after 20 minutes.
rule_files: [alerts.yml]
tests:
  - name: a busy but healthy server
    interval: 1m
    input_series:
      - {series: 'up{job="sluice"}', values: 1x20}
      - {series: 'sluice:replicas_ready{model_name="m"}', values: 1x20}
      - {series: 'vllm:request_success_total{model_name="m"}', values: 0+100x20}
      - {series: 'sluice:request_failures_total{model_name="m"}', values: 0+1x20}
      - {series: 'sluice:failovers_total{model_name="m", reason="replica_died"}', values: 0+0x20}
      - {series: 'sluice:failovers_total{model_name="m", reason="replica_left"}', values: 0+1x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="1.0"}', values: 0+99x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="10.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:num_requests_running{model_name="m"}', values: 10x20}
      - {series: 'vllm:num_requests_waiting{model_name="m"}', values: 15x20}
      - {series: 'vllm:num_preemptions_total{model_name="m"}', values: 0+10x20}
      - {series: 'sluice:gpu_starved_seconds_total{model_name="m"}', values: 0+2x20}
      - {series: 'sluice:gate_open{model_name="m"}', values: 1x20}
      - {series: 'sluice:transfers_total{model_name="m", outcome="failed"}', values: 0+0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: everything at fault
    interval: 1m
    input_series:
      - {series: 'up{job="sluice"}', values: 0x20}
      - {series: 'sluice:replicas_ready{model_name="m"}', values: 0x20}
      - {series: 'vllm:request_success_total{model_name="m"}', values: 0+100x20}
      - {series: 'sluice:request_failures_total{model_name="m"}', values: 0+10x20}
      - {series: 'sluice:failovers_total{model_name="m", reason="replica_died"}', values: 0+1x20}
      - {series: 'sluice:failovers_total{model_name="m", reason="replica_left"}', values: 0+1x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="1.0"}', values: 0+50x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="10.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:num_requests_running{model_name="m"}', values: 10x20}
      - {series: 'vllm:num_requests_waiting{model_name="m"}', values: 30x20}
      - {series: 'vllm:num_preemptions_total{model_name="m"}', values: 0+120x20}
      - {series: 'sluice:gpu_starved_seconds_total{model_name="m"}', values: 0+20x20}
      - {series: 'sluice:gate_open{model_name="m"}', values: 0x20}
      - {series: 'sluice:transfers_total{model_name="m", outcome="failed"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SluiceUnreachable"}', value: 1}
          - {labels: '{alertname="SluiceNoReplica"}', value: 1}
          - {labels: '{alertname="SluiceRequestsFailing"}', value: 1}
          - {labels: '{alertname="SluiceFailovers"}', value: 1}
          - {labels: '{alertname="SluiceSlowFirstToken"}', value: 1}
          - {labels: '{alertname="SluiceQueueBacklog"}', value: 1}
          - {labels: '{alertname="SluicePreempting"}', value: 1}
          - {labels: '{alertname="SluiceGpuStarved"}', value: 1}
          - {labels: '{alertname="SluiceGateShut"}', value: 1}
          - {labels: '{alertname="SluiceTransfersFailing"}', value: 1}

  - name: a trainer's pause and sleep
    interval: 1m
    input_series:
      - {series: 'sluice:paused{model_name="m"}', values: 1x20}
      - {series: 'sluice:sleeping{model_name="m"}', values: 1x20}
      - {series: 'sluice:gate_open{model_name="m"}', values: 0x20}
      - {series: 'vllm:num_requests_running{model_name="m"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{model_name="m"}', values: 99x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
