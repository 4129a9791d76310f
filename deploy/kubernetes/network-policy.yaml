# Only the proxy and the metrics scraper may connect to a host. A host reaches only DNS and its ledger.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cellhost-hosts
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: cellhost }
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [cells, turns] }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/component: proxy }
      ports: [{ port: 50051 }, { port: 50052 }]
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 9090 }]
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }, { port: 5432 }]
---
# Codex reaches its model over HTTPS at a public address.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cellhost-turns
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: turns }
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{ port: 443 }]
---
# Tokens guard the API. Codex's protocol has no tokens, so its port admits only the namespaces labelled for it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cellhost-proxy
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: proxy }
  policyTypes: [Ingress]
  ingress:
    - from: [{ namespaceSelector: {} }]
      ports: [{ port: 50051 }]
    - from:
        - namespaceSelector:
            matchLabels: { cellhost-code-mode: allowed }
      ports: [{ port: 50052 }]
