# Keeps the ledger in PostgreSQL in place of a file, as more than one replica needs:
#   export LEDGER_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml -f deploy/compose.ledger.yaml up

services:
  cells: &host
    environment:
      CELLHOST_LEDGER: postgres://cellhost:${LEDGER_PASSWORD:?}@ledger/cellhost
    depends_on:
      ledger: { condition: service_healthy }

  turns: *host

  ledger:
    image: postgres:17-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: cellhost
      POSTGRES_PASSWORD: ${LEDGER_PASSWORD:?}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, cellhost]
      interval: 2s
      retries: 30
    volumes: ["ledger:/var/lib/postgresql/data"]

volumes:
  ledger:
