//! The command line: one file for each command.

mod agent_settings;
mod ask;
mod code_mode_host;
mod command_tool;
mod run;
mod serve;
mod settings;

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    thread,
};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::sandbox::zygote;

/// Runs model-written JavaScript ("cells") in confined processes, over gRPC.
///
/// Without a command, it takes the command line of codex-code-mode-host and can stand in for it.
#[derive(Parser)]
#[command(name = "cellhost", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    code_mode_host: code_mode_host::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the gRPC API
    Serve(Box<serve::Args>),
    /// Run one script and print its output
    Run(run::Args),
    /// Ask the agent of a running server, and print its answer as it comes
    Ask(ask::Args),
}

pub fn main() -> ExitCode {
    dispatch().unwrap_or_else(|error| {
        eprintln!("cellhost: {error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch() -> anyhow::Result<ExitCode> {
    // A zygote must stay small and have one thread, so it branches off before anything is set up.
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    if let [first, settings] = &arguments[..]
        && first == zygote::ARGUMENT
    {
        return zygote::main(&settings.to_string_lossy()).map(|()| ExitCode::SUCCESS);
    }
    if arguments.is_empty() && io::stdin().is_terminal() {
        Cli::command().print_help()?;
        return Ok(ExitCode::SUCCESS);
    }

    let cli = Cli::parse();
    start_logging(if matches!(cli.command, Some(Command::Serve(_))) { "info" } else { "warn" });
    // Cells do the heavy work, in processes of their own, and need the other cores.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let command = runtime.spawn(async {
        match cli.command {
            Some(Command::Serve(args)) => serve::main(*args).await,
            Some(Command::Run(args)) => run::main(args).await,
            Some(Command::Ask(args)) => ask::main(args).await,
            None => code_mode_host::main(cli.code_mode_host).await,
        }
    });
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, so the runtime's threads are not waited for.
    runtime.shutdown_background();
    result?
}

fn start_logging(default_level: &str) {
    let filter = EnvFilter::try_from_env("CELLHOST_LOG").unwrap_or_else(|_| EnvFilter::new(default_level));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
}
