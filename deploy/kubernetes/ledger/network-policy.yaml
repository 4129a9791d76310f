apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cellhost-ledger
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: cells }
  policyTypes: [Egress]
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }, { port: 5432 }]
