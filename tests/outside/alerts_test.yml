rule_files: [../../examples/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'neap_leading{instance="a"}', values: 1x10 0x10 }
      - { series: 'neap_leading{instance="b"}', values: 0x21 }
      - { series: 'neap_gateway_replies_total{model="m",status="2xx"}', values: 0+100x21 }
      - { series: 'neap_gateway_replies_total{model="m",status="5xx"}', values: 0x10 0+50x10 }
      - { series: 'neap_gpus{state="unhealthy"}', values: 0x10 2x10 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - { labels: '{alertname="NeapHasNoLeader"}', value: 1 }
          - { labels: '{alertname="NeapModelIsFailing"}', value: 1 }
          - { labels: '{alertname="NeapGpusAreUnhealthy"}', value: 1 }
