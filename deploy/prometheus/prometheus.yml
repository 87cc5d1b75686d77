global:
  scrape_interval: 15s

rule_files:
  - alerts*.yml

scrape_configs:
  - job_name: retoma
    static_configs:
      - targets: ["server:7467"]
  - job_name: retoma-worker
    static_configs:
      - targets: ["worker:7468"]
