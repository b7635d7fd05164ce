apiVersion: 1
providers:
  - name: knowsteer
    type: file
    options: {path: /etc/grafana/dashboards}
