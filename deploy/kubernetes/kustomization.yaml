# Three servers and two workers, on a Postgres that you run. docs/deploy.md tells how to make the
# Secret `retoma` that they need, and in which order to apply an upgrade.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - migrate.yaml
  - payments.yaml
  - server.yaml
  - worker.yaml
images:
  # Add `newName`: where you pushed the image of deploy/Dockerfile.
  - name: retoma
    newTag: 0.2.0
