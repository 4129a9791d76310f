//! Tests through the real binary. Those that need another program are ignored unless asked for.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod cli;
mod client;
mod code_mode;
mod codex_cells;
mod codex_turns;
mod faults;
mod grpcurl;
mod language;
mod session;
mod support;
mod turn_rules;
