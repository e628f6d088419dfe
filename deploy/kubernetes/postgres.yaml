apiVersion: v1
kind: Service
metadata: {name: postgres}
spec:
  selector: {app: postgres}
  ports: [{name: postgres, port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  serviceName: postgres
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      securityContext: {runAsUser: 70, fsGroup: 70, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: postgres:17.6-alpine
          env:
            - {name: POSTGRES_USER, value: sluice}
            - {name: POSTGRES_DB, value: sluice}
            - {name: PGDATA, value: /var/lib/postgresql/data/sluice}  # a folder that its user owns
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: sluice, key: POSTGRES_PASSWORD}}
          readinessProbe: {exec: {command: [pg_isready, -h, 127.0.0.1, -U, sluice]}, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: 5432}, initialDelaySeconds: 120}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
