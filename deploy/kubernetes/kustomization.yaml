apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sluice
resources:
  - gateway.yaml
  - replica.yaml
  - redis.yaml
  - postgres.yaml
  - ../monitoring
images:
  - {name: sluice, newName: sluice, newTag: cpu}  # where you have pushed it
configMapGenerator:
  - name: settings  # any flag of the server, as a variable
    literals:
      - SLUICE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - SLUICE_HOST=0.0.0.0
      - SLUICE_DATA_DIR=/data
      - SLUICE_DRAIN_TIMEOUT=60
      - SLUICE_LOG_FORMAT=json
      - SLUICE_OTLP_TRACES_ENDPOINT=http://collector:4318
patches:
  - target: {kind: Deployment|StatefulSet}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: every-one}
      spec:
        template:
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
