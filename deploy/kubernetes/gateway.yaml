apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: gateway}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      terminationGracePeriodSeconds: 80  # the preStop sleep, SLUICE_DRAIN_TIMEOUT, and some more
      securityContext: {runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: gateway
          image: sluice
          command: [sluice, gateway]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: sluice}}]
          ports: [{name: http, containerPort: 8000}]
          # Not /ready or /health: a paused or broken mesh must still take admin calls and scrapes.
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          # The Service stops sending to the pod meanwhile. SIGTERM then starts the drain.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: "1", memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: data, emptyDir: {}}
