global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One target, however many gateways there are: each of them reports the whole mesh.
  - job_name: sluice
    static_configs:
      - targets: ["gateway:8000"]
