# A pod is one replica, and its name is the replica's id. Scale it with `kubectl scale`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: replica}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: replica}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: replica}
spec:
  progressDeadlineSeconds: 3600
  selector: {matchLabels: {app: replica}}
  template:
    metadata: {labels: {app: replica}}
    spec:
      shareProcessNamespace: true  # cache-transfer maps the worker's pool
      # SIGTERM drains the scheduler and the worker. What is left then moves to another replica.
      terminationGracePeriodSeconds: 80
      securityContext: {runAsUser: 10001, fsGroup: 10001}
      initContainers:
        - name: cache-transfer
          image: sluice
          command: [sluice, cache-transfer]
          restartPolicy: Always  # a sidecar, so it outlasts the drain
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: sluice}}]
          env: [{name: SLUICE_REPLICA_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          startupProbe:
            exec: {command: [sluice, probe, cache-transfer]}
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: [sluice, probe, cache-transfer, --liveness]}
            timeoutSeconds: 15
            periodSeconds: 20
          resources: {requests: {cpu: 500m, memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: scheduler
          image: sluice
          command: [sluice, scheduler]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: sluice}}]
          env: [{name: SLUICE_REPLICA_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          startupProbe:
            exec: {command: [sluice, probe, scheduler]}
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: [sluice, probe, scheduler, --liveness]}
            timeoutSeconds: 15
            periodSeconds: 20
          resources: {requests: {cpu: "1", memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
        - name: worker
          image: sluice
          command: [sluice, worker]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: sluice}}]
          env: [{name: SLUICE_REPLICA_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          startupProbe:
            exec: {command: [sluice, probe, worker]}
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 720  # an hour, for the download
          livenessProbe:
            exec: {command: [sluice, probe, worker, --liveness]}
            timeoutSeconds: 15
            periodSeconds: 20
          resources: {requests: {cpu: "2", memory: 6Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: data, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
