//! The command line: one file for each command, and for each group of settings.

mod admin;
mod agent_settings;
mod approvals;
mod ask;
mod code_mode_host;
mod command_tool;
mod config_file;
mod doctor;
mod gateway_settings;
mod health;
mod import;
mod init;
mod ledger_settings;
mod logging;
mod login;
mod mcp;
mod mcp_settings;
mod module_files;
mod private_host;
mod remote;
mod rule_settings;
mod run;
mod runs;
mod serve;
mod server_settings;
mod settings;
mod table;
mod variables;

use std::{
    env,
    ffi::OsString,
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
    thread,
};

use cellhost_engine::Engine;
use cellhost_sandbox::{sealed, zygote};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use self::{config_file::ConfigFile, server_settings::LogFormat};
use crate::telemetry::Exporter;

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
    /// Log in to an MCP server or an API that uses OAuth
    Login(Box<login::Args>),
    /// Ask the agent of a running server, and print its answer as it comes
    Ask(Box<ask::Args>),
    /// Check the settings of `serve`: the sandbox, the credentials, the ledger, Codex and the MCP servers
    Doctor(Box<serve::Args>),
    /// List the live cells of a running server. It needs the admin token
    Ps(remote::Remote),
    /// End a cell, a turn or a run. It needs the admin token
    Kill(admin::KillArgs),
    /// List your runs in the ledger, and the calls that they wait for
    Runs(Box<runs::ListArgs>),
    /// Approve or decline a call that a run waits for
    Approve(Box<runs::ApproveArgs>),
    /// List the tools that are always approved in MCP clients, or take that back
    Approvals(approvals::Args),
    /// Move the conversations that an earlier release kept in a CODEX_HOME into the ledger
    Import(import::Args),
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
    // A zygote must stay small and single-threaded, so check for that mode before anything else is set up.
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    if let [first, settings] = &arguments[..]
        && first == zygote::ARGUMENT
    {
        let prepare = || Engine::new(sealed::copy).map(|engine| move |socket| engine.serve(socket));
        return zygote::main(&settings.to_string_lossy(), prepare).map(|()| ExitCode::SUCCESS);
    }
    if arguments.is_empty() && io::stdin().is_terminal() {
        Cli::command().print_help()?;
        return Ok(ExitCode::SUCCESS);
    }
    if std::process::id() == 1 {
        return init::main();
    }

    let (command_line, _socket_folder, config_folder) = match &arguments[..] {
        [first, parent, flags @ ..] if first == private_host::ARGUMENT => {
            let host = private_host::prepare(parent, flags)?;
            (host.command_line, Some(host.socket_folder), Some(host.config_folder))
        }
        _ => (env::args_os().collect(), None, None),
    };
    let (cli, file) = match parse(&command_line).map_err(anyhow::Error::downcast::<clap::Error>) {
        Ok(parsed) => parsed,
        // This is returned, and not left to clap's own exit, so that a private host's folders are removed.
        Err(Ok(usage)) => {
            return Ok(usage.print().map(|()| ExitCode::from(usage.exit_code() as u8)).unwrap_or(ExitCode::FAILURE));
        }
        Err(Err(error)) => return Err(error),
    };
    let (operations, default_level) = match &cli.command {
        Some(Command::Serve(args)) => (Some(&args.server.operations), "info"),
        None => (Some(&cli.code_mode_host.server.operations), "warn"),
        Some(Command::Doctor(args)) => (Some(&args.server.operations), "warn"),
        Some(_) => (None, "warn"),
    };
    let filter = match &cli.command {
        Some(Command::Mcp(args)) => args.log.clone(),
        _ => operations.map_or_else(|| env::var("CELLHOST_LOG").ok(), |operations| operations.log.clone()),
    };
    logging::start(filter.as_deref(), default_level, operations.map_or(LogFormat::Text, |given| given.log_format));
    variables::warn_of_unknown(Cli::command);
    let _exporter =
        operations.map(|operations| Exporter::start(operations.otel_trace_exporter.as_deref())).transpose()?;

    // Use half of the cores. Cells do the heavy work in their own processes, and need the other half.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let command = runtime.spawn(async {
        // Without a handler, a write that passes a limit on file sizes would kill the host, and not just fail.
        let _file_too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        match cli.command {
            None => serve::main(cli.code_mode_host.into_config(file.quotas_by_caller)?).await,
            Some(Command::Serve(args)) => {
                let config = args.into_config(file)?;
                drop(config_folder);
                serve::main(config).await
            }
            Some(Command::Doctor(args)) => doctor::main(args.into_config(file)?).await,
            Some(Command::Mcp(args)) => mcp::main(*args, file).await,
            Some(Command::Login(args)) => login::main(*args, file).await,
            Some(Command::Run(args)) => run::main(*args).await,
            Some(Command::Ask(args)) => ask::main(*args).await,
            Some(Command::Ps(remote)) => admin::ps(remote).await,
            Some(Command::Kill(args)) => admin::kill(args).await,
            Some(Command::Runs(args)) => runs::list(*args).await,
            Some(Command::Approve(args)) => runs::approve(*args).await,
            Some(Command::Approvals(args)) => approvals::main(args).await,
            Some(Command::Import(args)) => import::main(args).await,
            Some(Command::Health(args)) => health::main(args).await,
        }
    });
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, so the runtime's threads are not waited for.
    runtime.shutdown_background();
    result?
}

/// With a config file, the command line is parsed again, with the file's values as defaults.
fn parse(command_line: &[OsString]) -> anyhow::Result<(Cli, ConfigFile)> {
    let (mut matches, mut file) = (Cli::command().try_get_matches_from(command_line)?, ConfigFile::default());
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
        matches = command.try_get_matches_from(command_line)?;
    }
    Ok((Cli::from_arg_matches(&matches)?, file))
}
