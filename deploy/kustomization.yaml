# kubectl create secret generic cellhost --from-file=tokens --from-file=admin-token
# kubectl create secret generic cellhost-ledger --from-literal=url=postgres://USER:PASSWORD@HOST/DATABASE
# kubectl create secret generic cellhost-model --from-literal=OPENAI_API_KEY=KEY
# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs: { app.kubernetes.io/name: cellhost }
    includeSelectors: true

resources:
  - kubernetes/cells.yaml
  - kubernetes/turns.yaml
  - kubernetes/proxy.yaml
  - kubernetes/network-policy.yaml

# Add kubernetes/gateway for MCP over HTTP.
components: []

patches:
  - path: kubernetes/host.patch.yaml
    target: { kind: Deployment, name: "cellhost-(cells|turns)" }

configMapGenerator:
  - name: cellhost
    files: [kubernetes/cellhost.toml]
  - name: cellhost-codex
    files: [kubernetes/codex.toml]
  - name: cellhost-proxy
    files: [haproxy.cfg]

# Add `newName` to say where you pushed the images.
images:
  - { name: cellhost, newTag: 0.1.0 }
  - { name: cellhost-codex, newTag: 0.1.0 }
