# Run this before the check if the service's own user may not migrate.
apiVersion: batch/v1
kind: Job
metadata:
  name: millrace-migrate
  labels: { step: migrate }
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: migrate
          image: image
          args: [migrate]
          envFrom:
            - secretRef: { name: millrace }
            - secretRef: { name: millrace-migrate, optional: true } # Its DATABASE_URL, of the tables' owner, comes before the service's.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
