# The pods take their settings from a Secret with the service's name. Millrace's docs/deployment.md has the steps of a rollout.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
images:
  - { name: image, newName: registry.example.com/millrace, newTag: "1.0.0" }
resources:
  - migrate.yaml
  - check.yaml
  - service.yaml
  # - podmonitor.yaml # for the Prometheus Operator
