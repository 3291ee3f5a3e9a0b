# For a Prometheus of your own. Give each service a job with its name.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: millrace
    scrape_interval: 30s
    authorization: { credentials_file: metrics-token } # It holds METRICS_TOKEN.
    static_configs:
      - targets: ["127.0.0.1:8081"]
