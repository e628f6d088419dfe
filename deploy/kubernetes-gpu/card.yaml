# A claim, because two containers must share the card, and nvidia.com/gpu gives each its own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: card}
spec:
  spec:
    devices:
      requests:
        - name: card
          exactly: {deviceClassName: gpu.nvidia.com}
