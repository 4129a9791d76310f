apiVersion: apps/v1
kind: Deployment
metadata:
  name: cellhost-proxy
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/component: proxy }
  template:
    metadata:
      labels: { app.kubernetes.io/component: proxy }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: haproxy
          image: haproxy:2.6-bookworm
          env:
            # HAProxy's resolver uses no search path.
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - { name: CELL_HOSTS, value: cellhost-cells.$(NAMESPACE).svc.cluster.local }
            - { name: TURN_HOSTS, value: cellhost-turns.$(NAMESPACE).svc.cluster.local }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: code-mode, containerPort: 50052 }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 512Mi }
          readinessProbe:
            tcpSocket: { port: grpc }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy, readOnly: true }
      volumes:
        - { name: config, configMap: { name: cellhost-proxy } }
---
apiVersion: v1
kind: Service
metadata:
  name: cellhost
spec:
  # Each proxy learns routes by itself, so all connections of one Codex must reach the same proxy.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: { timeoutSeconds: 86400 }
  selector: { app.kubernetes.io/component: proxy }
  ports:
    - { name: grpc, port: 50051 }
    - { name: code-mode, port: 50052 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellhost-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: proxy }
