# One host of cells on this machine's loopback. First write its token file:
#   echo "me $(openssl rand -hex 32)" > deploy/tokens
#   docker compose -f deploy/compose.yaml up
# Add `--profile turns` for a second host that has Codex.

x-host: &host
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 2g
  pids_limit: 4096
  ulimits:
    nofile: 65536
  stop_grace_period: 30s
  restart: unless-stopped
  secrets: [tokens]
  environment:
    CELLHOST_TOKEN_FILE: /run/secrets/tokens

services:
  cells:
    <<: *host
    image: cellhost
    build: { context: .., dockerfile: deploy/Dockerfile, target: cellhost }
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9090:9090"]
    volumes: ["state:/var/lib/cellhost"]

  turns:
    <<: *host
    profiles: [turns]
    image: cellhost-codex
    build: { context: .., dockerfile: deploy/Dockerfile, target: with-codex }
    ports: ["127.0.0.1:50061:50051", "127.0.0.1:9091:9090"]
    tmpfs: [/tmp]
    volumes: ["codex-home:/var/lib/codex"]

secrets:
  tokens:
    file: tokens

volumes:
  state:
  codex-home:
