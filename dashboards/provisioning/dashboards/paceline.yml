apiVersion: 1
providers:
  - name: Paceline
    folder: Paceline
    type: file
    options:
      path: /var/lib/grafana/dashboards/paceline
