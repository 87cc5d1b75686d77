# The example's stand-in for a payment provider. Leave it out once the workers run your own code.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: retoma-payments
  labels: { app.kubernetes.io/name: retoma-payments }
spec:
  # It keeps its payments and their idempotency keys in memory, so a second would pay a retry again.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: retoma-payments }
  template:
    metadata:
      labels: { app.kubernetes.io/name: retoma-payments }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: payments
          image: retoma
          command: [python, examples/payments.py, "7480"]
          env:
            - { name: PAYMENTS_HOST, value: 0.0.0.0 }
          ports:
            - { name: http, containerPort: 7480 }
          readinessProbe:
            tcpSocket: { port: http }
            periodSeconds: 5
          resources:
            requests: { cpu: 10m, memory: 64Mi }
            limits: { memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: retoma-payments
  labels: { app.kubernetes.io/name: retoma-payments }
spec:
  selector: { app.kubernetes.io/name: retoma-payments }
  ports:
    - { name: http, port: 7480, targetPort: http }
