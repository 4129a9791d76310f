//! The cellhost server and its command line. `docs/architecture.md` is the map.

#![forbid(unsafe_code)]

mod admission;
mod agent;
mod app_server;
mod cli;
mod calls;
mod grpc;
mod host;
mod mcp_server;
mod plumbing;
mod runs;
mod server;
mod session;
mod upstreams;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
