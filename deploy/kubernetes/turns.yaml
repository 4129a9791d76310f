apiVersion: apps/v1
kind: Deployment
metadata:
  name: cellhost-turns
spec:
  # Any number will do, up to the 64 slots in haproxy.cfg, some of which a rollout needs.
  replicas: 3
  selector:
    matchLabels: { app.kubernetes.io/component: turns }
  # The proxy must find a new pod before an old one goes.
  minReadySeconds: 15
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/component: turns }
    spec:
      containers:
        - name: cellhost
          image: cellhost-codex
          env:
            # Codex's own memory is outside this budget.
            - { name: CELLHOST_MAX_MEMORY, value: 2GiB }
          # The key that `env_key` names in Codex's config.toml.
          envFrom:
            - secretRef: { name: cellhost-model, optional: true }
          volumeMounts:
            - { name: codex-home, mountPath: /var/lib/codex }
            - { name: codex-config, mountPath: /var/lib/codex/config.toml, subPath: codex.toml, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
        # It holds only copies of what the ledger has.
        - { name: codex-home, emptyDir: { sizeLimit: 10Gi } }
        - { name: codex-config, configMap: { name: cellhost-codex } }
---
apiVersion: v1
kind: Service
metadata:
  name: cellhost-turns
spec:
  clusterIP: None
  # The proxy checks health itself, and must keep the address of a pod that drains.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: turns }
  ports:
    - { name: grpc, port: 50051 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellhost-turns
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: turns }
