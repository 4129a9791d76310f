# Serves MCP over HTTP on port 8080 of the Service cellhost. Set mcp_url and your servers in cellhost.toml, and add a
# network policy that lets the hosts of cells reach those servers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target: { kind: Deployment, name: cellhost-cells }
    patch: |-
      - { op: add, path: /spec/template/spec/containers/0/env/-, value: { name: CELLHOST_MCP_LISTEN, value: "0.0.0.0:8080" } }
  - target: { kind: Deployment, name: cellhost-proxy }
    patch: |-
      - { op: add, path: /spec/template/spec/containers/0/env/-, value: { name: MCP_PORT, value: "8080" } }
  - target: { kind: Service, name: cellhost }
    patch: |-
      - { op: add, path: /spec/ports/-, value: { name: mcp, port: 8080 } }
  - target: { kind: NetworkPolicy, name: "cellhost-(hosts|proxy)" }
    patch: |-
      - { op: add, path: /spec/ingress/0/ports/-, value: { port: 8080 } }
