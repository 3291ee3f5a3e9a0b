# Run this before a rollout. It fails if the new build would be refused, or a setting is wrong.
# It is no init container, since that would keep the API from starting while the broker is away.
apiVersion: batch/v1
kind: Job
metadata:
  name: millrace-check
  labels: { step: check }
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 120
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
        - name: check
          image: image
          args: [check]
          envFrom:
            - secretRef: { name: millrace }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
