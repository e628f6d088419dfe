apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  strategy: {type: Recreate}  # two at once would split the mesh
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      securityContext: {runAsUser: 999}
      containers:
        - name: redis
          image: redis:7.4.6-alpine
          args: [--save, "", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: sluice, key: REDIS_PASSWORD}}
          readinessProbe: {exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 10}
          resources: {requests: {cpu: 500m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
