//! The command line: one file for each command, and for each group of settings.

mod admin;
mod agent_settings;
mod ask;
mod code_mode_host;
mod command_tool;
mod config_file;
mod doctor;
mod health;
mod init;
mod mcp;
mod mcp_settings;
mod remote;
mod run;
mod serve;
mod server_settings;
mod settings;

use std::{
    env,
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
    thread,
};

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use self::{
    config_file::ConfigFile,
    server_settings::{LogFormat, Operations},
};
use crate::{sandbox::zygote, telemetry::Exporter};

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
#[command(defer = true)]
enum Command {
    /// Serve the gRPC API
    Serve(Box<serve::Args>),
    /// Run one script and print its output
    Run(Box<run::Args>),
    /// Serve MCP on standard input and output, with other MCP servers behind one exec tool
    Mcp(Box<mcp::Args>),
    /// Ask the agent of a running server, and print its answer as it comes
    Ask(Box<ask::Args>),
    /// Say which sandbox layers this machine gives, and whether Codex and the MCP servers are reachable
    Doctor(Box<serve::Args>),
    /// List the live cells of a running server. It needs the admin token
    Ps(remote::Remote),
    /// End a live cell. It needs the admin token
    Kill(admin::KillArgs),
    /// Exit with status 0 if a server is healthy
    Health(health::Args),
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
    if std::process::id() == 1 {
        return init::main();
    }

    let (cli, file) = parse()?;
    let (operations, default_level) = match &cli.command {
        Some(Command::Serve(args)) => (Some(&args.server.operations), "info"),
        None => (Some(&cli.code_mode_host.server.operations), "warn"),
        Some(_) => (None, "warn"),
    };
    start_logging(operations, default_level);
    let endpoint = operations.and_then(|operations| operations.otel_trace_exporter.as_deref());
    let endpoint = endpoint.map(server_settings::trace_endpoint).transpose().context("--otel-trace-exporter")?;
    let _exporter = endpoint.as_ref().map(Exporter::start).transpose()?;

    // Cells do the heavy work, in processes of their own, and need the other cores.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let command = runtime.spawn(async {
        match cli.command {
            None => serve::main(cli.code_mode_host.into_config(file.quotas_by_caller)?).await,
            Some(Command::Serve(args)) => serve::main(args.into_config(file)?).await,
            Some(Command::Doctor(args)) => doctor::main(args.into_config(file)?.1).await,
            Some(Command::Mcp(args)) => mcp::main(*args, file.mcp).await,
            Some(Command::Run(args)) => run::main(*args).await,
            Some(Command::Ask(args)) => ask::main(*args).await,
            Some(Command::Ps(remote)) => admin::ps(remote).await,
            Some(Command::Kill(args)) => admin::kill(args).await,
            Some(Command::Health(args)) => health::main(args).await,
        }
    });
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, so the runtime's threads are not waited for.
    runtime.shutdown_background();
    result?
}

/// With a config file, the command line is parsed again, with the file's values as defaults.
fn parse() -> anyhow::Result<(Cli, ConfigFile)> {
    let (mut matches, mut file) = (Cli::command().get_matches(), ConfigFile::default());
    let (name, given) = matches.subcommand().unwrap_or(("", &matches));
    if let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") {
        let mut command = Cli::command();
        command.build();
        let with_settings = ["serve", "mcp"].into_iter().filter_map(|name| command.find_subcommand(name));
        file = ConfigFile::read(path, &with_settings.flat_map(clap::Command::get_arguments).collect::<Vec<_>>())?;
        let command = if name.is_empty() {
            file.apply(command)
        } else {
            command.mut_subcommand(name, |command| file.apply(command))
        };
        matches = command.get_matches();
    }
    Ok((Cli::from_arg_matches(&matches)?, file))
}

fn start_logging(operations: Option<&Operations>, default_level: &str) {
    let asked = operations.map_or_else(|| env::var("CELLHOST_LOG").ok(), |operations| operations.log.clone());
    // At their finer levels, other crates log the headers and bodies that pass through them. rmcp does at any.
    let own_detail_only = filter_fn(|event| {
        event.target().starts_with("cellhost")
            || (*event.level() <= tracing::Level::INFO && !event.target().starts_with("rmcp"))
    });
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(asked.as_deref().unwrap_or(default_level)))
        .with_writer(io::stderr);
    if operations.is_some_and(|operations| operations.log_format == LogFormat::Json) {
        logs.json().flatten_event(true).finish().with(own_detail_only).init();
    } else {
        logs.with_ansi(io::stderr().is_terminal()).finish().with(own_detail_only).init();
    }
}
