# Every JSON file in this folder is a dashboard.
apiVersion: 1
providers:
  - name: Retoma
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
