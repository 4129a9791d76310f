apiVersion: apps/v1
kind: Deployment
metadata:
  name: cellhost-cells
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: cells }
  # The proxy must find a new pod before an old one goes.
  minReadySeconds: 15
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/component: cells }
    spec:
      containers:
        - name: cellhost
          image: cellhost
          env:
            - { name: CELLHOST_CODE_MODE_LISTEN, value: "grpc://0.0.0.0:50052" }
            # Needed for the code-mode listener, which the network policy guards. The main listener still requires
            # tokens.
            - { name: CELLHOST_ALLOW_UNAUTHENTICATED, value: "true" }
          ports:
            - { name: code-mode, containerPort: 50052 }
---
apiVersion: v1
kind: Service
metadata:
  name: cellhost-cells
spec:
  clusterIP: None
  # The proxy checks health itself, and must keep the address of a pod that drains.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: cells }
  ports:
    - { name: grpc, port: 50051 }
    - { name: code-mode, port: 50052 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cellhost-cells
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: cellhost-cells }
  minReplicas: 3
  # haproxy.cfg has 64 slots, some of which a rollout needs.
  maxReplicas: 48
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
    - type: Resource
      resource: { name: memory, target: { type: Utilization, averageUtilization: 50 } }
  behavior:
    # Removing a pod ends its sessions.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellhost-cells
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: cells }
