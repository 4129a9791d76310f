version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Codex chose the names of its protocol.
  ignore: [proto/codex]
breaking:
  use: [FILE]
  # This package is a stored format and no API. Its fixtures hold it to the bytes of each release.
  ignore: [proto/cellhost/continuation]
