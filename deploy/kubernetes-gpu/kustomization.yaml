apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sluice
resources: [../kubernetes, card.yaml]
images:
  - {name: sluice, newName: sluice, newTag: gpu}  # where you have pushed it
configMapGenerator:
  - {name: settings, behavior: merge, literals: [SLUICE_DEVICE=cuda]}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: replica}
      spec:
        # A new pod takes the card that an old one gives up, so a rollout needs no spare one.
        strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
        template:
          spec:
            resourceClaims: [{name: card, resourceClaimTemplateName: card}]
            initContainers:
              - {name: cache-transfer, resources: {claims: [{name: card}]}}
            containers:
              - {name: worker, resources: {claims: [{name: card}]}}
