apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cellhost-turns
spec:
  # Fixed: haproxy.cfg hashes callers onto three shards.
  replicas: 3
  serviceName: cellhost-turns
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/component: turns }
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
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
  volumeClaimTemplates:
    - metadata:
        name: codex-home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: cellhost-turns
spec:
  clusterIP: None
  # A shard that drains still takes the tool results of its running turns.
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
