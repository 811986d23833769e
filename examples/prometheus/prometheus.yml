# Each target is a service's `metrics_listen`.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: neap-coordinator
    static_configs: [{ targets: ["head-1:7420", "head-2:7420"] }]
  - job_name: neap-gateway
    static_configs: [{ targets: ["head-1:7421"] }]
  - job_name: neap-agent
    static_configs: [{ targets: ["gpu-01:7422", "gpu-02:7422"] }]
