apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes.yaml]
configMapGenerator:
  - {name: collector, files: [collector.yml]}
  - {name: prometheus, files: [prometheus.yml, alerts.yml]}
  - {name: grafana-datasources, files: [datasources.yml]}
  - {name: grafana-providers, files: [dashboards.yml]}
  - name: grafana-dashboards
    files: [dashboards/traffic.json, dashboards/cache.json, dashboards/traces.json]
