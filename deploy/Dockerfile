# From the top of the checkout:
#   docker build -f deploy/Dockerfile -t cellhost .
#   docker build -f deploy/Dockerfile -t cellhost-codex --target with-codex .

ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG NODE_IMAGE=docker.io/library/node:22-bookworm-slim
ARG DEBIAN_IMAGE=docker.io/library/debian:bookworm-slim
# An image that has the binary as /cellhost, with its libraries and CA certificates. With one, nothing is compiled.
ARG BINARY_IMAGE=compile

FROM $RUST_IMAGE AS compile
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    CARGO_PROFILE_RELEASE_STRIP=true cargo build --release --locked \
    && cp target/release/cellhost /cellhost

FROM $BINARY_IMAGE AS build
COPY deploy/make-root /
RUN /make-root /cellhost /image

FROM $NODE_IMAGE AS codex
RUN npm install --ignore-scripts --prefix /npm @openai/codex@0.177.3 \
    && mv /npm/node_modules/@openai/codex-linux-*/vendor/* /codex

# Codex needs certificates to reach its model, and a shell for the callers who may use one.
FROM $DEBIAN_IMAGE AS with-codex
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates tzdata \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 65532 --create-home --home-dir /var/lib/codex cellhost
COPY --from=codex /codex /opt/codex
COPY --from=build /image/usr/local/bin/cellhost /usr/local/bin/
COPY --from=build /image/etc/cellhost-image /etc/
USER 65532:65532
WORKDIR /var/lib/codex
VOLUME /var/lib/codex
ENV CODEX_HOME=/var/lib/codex CELLHOST_CODEX=/opt/codex/bin/codex
ENV CELLHOST_LISTEN=grpc://0.0.0.0:50051 CELLHOST_METRICS_LISTEN=0.0.0.0:9090 CELLHOST_LOG_FORMAT=json
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --timeout=6s CMD ["/usr/local/bin/cellhost", "health", "127.0.0.1:9090"]
ENTRYPOINT ["/usr/local/bin/cellhost"]
CMD ["serve"]

FROM scratch AS cellhost
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /image/var/lib/cellhost /var/lib/cellhost
USER 65532:65532
VOLUME /var/lib/cellhost
ENV XDG_STATE_HOME=/var/lib/cellhost
ENV CELLHOST_LISTEN=grpc://0.0.0.0:50051 CELLHOST_METRICS_LISTEN=0.0.0.0:9090 CELLHOST_LOG_FORMAT=json
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --timeout=6s CMD ["/usr/local/bin/cellhost", "health", "127.0.0.1:9090"]
ENTRYPOINT ["/usr/local/bin/cellhost"]
CMD ["serve"]
