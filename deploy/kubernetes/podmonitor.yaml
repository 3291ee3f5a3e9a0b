apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: millrace
  labels: { step: serve }
spec:
  jobLabel: app.kubernetes.io/name # The dashboard and the alerts tell services apart by their job.
  selector:
    matchLabels: { app.kubernetes.io/name: millrace }
  podMetricsEndpoints:
    - port: admin
      interval: 30s
      authorization:
        credentials: { name: millrace, key: METRICS_TOKEN }
