//! The cellhost server and its command line. `docs/architecture.md` is the map.

#![forbid(unsafe_code)]

mod admission;
mod agent;
mod app_server;
mod calls;
mod cli;
mod codex_import;
mod grpc;
mod host;
mod ledger;
mod mcp_server;
mod plumbing;
mod rollout;
mod runs;
mod server;
mod session;
mod telemetry;
mod upstreams;

fn main() -> std::process::ExitCode {
    cli::main()
}
