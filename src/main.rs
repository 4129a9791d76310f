//! The cellhost server and its command line. `docs/architecture.md` is the map.

mod agent;
mod app_server;
mod caller;
mod cli;
mod clock;
mod content;
#[allow(unsafe_code, reason = "it owns QuickJS's heap")]
mod engine;
mod grpc;
mod http_client;
mod json;
mod limits;
mod mcp_server;
mod place;
mod queue;
mod quota;
mod recent;
mod refusal;
#[allow(unsafe_code, reason = "it forks and confines processes")]
mod sandbox;
mod server;
mod session;
mod telemetry;
mod text_file;
mod tools;

fn main() -> std::process::ExitCode {
    cli::main()
}
