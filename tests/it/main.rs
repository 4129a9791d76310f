//! Tests through the real binary. Those that need another program are ignored unless asked for.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod access;
mod cli;
mod client;
mod code_mode;
mod codex_cells;
mod codex_turns;
mod deploy;
mod descriptions;
mod examples;
mod faults;
mod grpcurl;
mod language;
mod leniency;
mod mcp;
mod mcp_server;
mod operations;
mod replay;
mod replicas;
mod runs;
mod session;
mod settings;
mod support;
mod telemetry;
mod turn_rules;
