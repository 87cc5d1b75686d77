# The example's workers. Yours differ in the image and the app that they name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: retoma-worker
  labels: { app.kubernetes.io/name: retoma-worker }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels: { app.kubernetes.io/name: retoma-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: retoma-worker }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7468"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: retoma
          # Keep --grace at least 6 s below terminationGracePeriodSeconds.
          args: [worker, examples/refund_agent.py, --grace, 20s, --on-error, block]
          env:
            - { name: RETOMA_ADDRESS, value: "retoma:7466" }
            - name: RETOMA_TOKEN
              valueFrom:
                secretKeyRef: { name: retoma, key: worker-token }
            - { name: PAYMENTS_URL, value: "http://retoma-payments:7480" }
            - { name: RETOMA_PATIENCE, value: 2m }
            - { name: RETOMA_CONCURRENCY, value: "100" }
            - { name: RETOMA_METRICS, value: "0.0.0.0:7468" }
            - { name: RETOMA_LOG_FORMAT, value: json }
          ports:
            - { name: metrics, containerPort: 7468 }
          # A rollout waits for this. There is no liveness probe: a worker outlasts an outage.
          startupProbe:
            exec:
              command: [python, healthcheck.py, worker]
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 30
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: retoma-worker
  labels: { app.kubernetes.io/name: retoma-worker }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: retoma-worker }
