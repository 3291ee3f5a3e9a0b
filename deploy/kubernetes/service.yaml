apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace
  labels: { step: serve }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 } # Three replicas fit PostgreSQL's default of 100 connections.
  selector:
    matchLabels: { app.kubernetes.io/name: millrace }
  template:
    metadata:
      labels: { app.kubernetes.io/name: millrace }
    spec:
      terminationGracePeriodSeconds: 35 # This is 5 s to leave the Service, 20 s to drain, and some slack.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: millrace }
      containers:
        - name: service
          image: image
          args: [serve]
          envFrom:
            - secretRef: { name: millrace }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports:
            - { name: api, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          # A replica that migrates, or waits for its database, is alive and not ready.
          livenessProbe: { httpGet: { path: /healthz, port: api }, periodSeconds: 10, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: api }, periodSeconds: 5, timeoutSeconds: 3 }
          lifecycle:
            preStop: { sleep: { seconds: 5 } }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          # This outlives a crashed container, so the next one can find the message that killed it.
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
---
# The console is left out. Reach it with: kubectl port-forward deployment/millrace 8081
apiVersion: v1
kind: Service
metadata:
  name: millrace
  labels: { step: serve }
spec:
  selector: { app.kubernetes.io/name: millrace }
  ports:
    - { name: api, port: 80, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: millrace
  labels: { step: serve }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: millrace }
