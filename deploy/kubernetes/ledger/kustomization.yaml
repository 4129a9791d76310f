# Gives the hosts of cells a ledger in your PostgreSQL. Its URL is the key `url` of the secret cellhost-ledger.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [network-policy.yaml]

patches:
  - target: { kind: Deployment, name: cellhost-cells }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: { name: CELLHOST_LEDGER, valueFrom: { secretKeyRef: { name: cellhost-ledger, key: url } } }
