version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Codex chose the names of its protocol.
  ignore: [proto/codex]
