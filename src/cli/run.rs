//! `cellhost run`.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail};
use cellhost::client::{Client, Content, Script, Session, State};
use cellhost_frames::{Limit, LimitOf, ScriptRules};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

use super::{
    command_tool::CommandTool,
    remote::Remote,
    settings::{HostSettings, edition},
};
use crate::{
    plumbing::{clock::FOREVER, text_file},
    server::{Address, Config, Server},
};

/// The status with which shells report a command that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// How many items of output are written at a time.
const BATCH: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// The script, or - for standard input
    file: PathBuf,
    /// Lets the script call tools.NAME: the shell runs COMMAND, which reads JSON and writes JSON
    #[arg(long = "tool", value_name = "NAME=COMMAND")]
    tools: Vec<CommandTool>,
    /// 1 runs the script as Codex would, and not under cellhost's own rules
    #[arg(long, env = "CELLHOST_EDITION", value_name = "NUMBER", value_parser = edition, default_value = "2")]
    edition: ScriptRules,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    settings: HostSettings,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let has_wall_time = args.settings.has_wall_time();
    let mut config = args.settings.into_config()?;
    if !has_wall_time {
        // Whoever starts a script from a shell can stop it there.
        config.limits.session.wall_time = FOREVER;
    }
    let source = read_source(&args.file, config.limits.session.source_bytes)
        .await
        .with_context(|| format!("reading {}", args.file.display()))?;
    let message_bytes = config.limits.session.message_bytes;
    // They go with the request, so that another host has them too.
    let modules = std::mem::take(&mut config.modules);
    let client =
        if args.remote.server.is_some() { args.remote.connect().await? } else { connect_to_embedded(config).await? };
    let commands = tokio_util::task::TaskTracker::new();
    let mut session = client.session().edition(args.edition.edition());
    for tool in args.tools {
        session = session.tool(tool.into_tool(message_bytes, commands.clone()));
    }
    for (name, source) in modules {
        session = session.module(name, source);
    }
    let session = session.open().await?;
    let result = tokio::select! {
        result = run(&session, source) => result,
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::from(INTERRUPTED)),
    };
    // Closing the session cancels the calls that are still running, which kills their commands.
    drop(session);
    commands.close();
    commands.wait().await;
    result
}

async fn run(session: &Session, source: String) -> anyhow::Result<ExitCode> {
    let (output, printed) = mpsc::channel(BATCH);
    // All the output is streamed, so the result needs none.
    let script = Script::new(source).stream_output(output).max_output_tokens(0);
    let running =
        async { anyhow::Ok(session.run(script.on_notification(|text| async move { eprintln!("{text}") })).await?) };
    match tokio::try_join!(running, print(printed)) {
        Ok((result, ())) => match result.outcome.state {
            State::Completed => Ok(ExitCode::SUCCESS),
            State::Failed(error) => {
                eprintln!("{error}");
                Ok(ExitCode::FAILURE)
            }
            state => bail!("the cell ended as {state:?}"),
        },
        // The reader, such as `head`, closed the pipe because it has read enough. That is not an error.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => Err(error),
    }
}

async fn print(mut printed: mpsc::Receiver<Content>) -> anyhow::Result<()> {
    let (mut stdout, mut items) = (tokio::io::stdout(), Vec::new());
    while printed.recv_many(&mut items, BATCH).await > 0 {
        let mut lines = String::new();
        for item in items.drain(..) {
            if let Content::Text(line) | Content::Image { url: line, .. } | Content::Audio { url: line, .. } = &item {
                lines.extend([line, "\n"]);
            }
        }
        stdout.write_all(lines.as_bytes()).await?;
        stdout.flush().await?;
    }
    Ok(())
}

async fn read_source(path: &Path, bytes: usize) -> anyhow::Result<String> {
    let file: Box<dyn AsyncRead + Send + Unpin> =
        if path == "-" { Box::new(tokio::io::stdin()) } else { Box::new(tokio::fs::File::open(path).await?) };
    read_text(file, Limit::Source, bytes).await
}

/// Reads text of at most `bytes` bytes. Stops reading as soon as the input exceeds that limit.
pub async fn read_text(reader: impl AsyncRead + Unpin, limit: LimitOf, bytes: usize) -> anyhow::Result<String> {
    let mut content = Vec::new();
    reader.take((bytes as u64).saturating_add(1)).read_to_end(&mut content).await?;
    text_file::decode(content, limit, bytes)
}

/// Starts a server that lives as long as this process.
async fn connect_to_embedded(config: Config) -> anyhow::Result<Client> {
    let server = Server::start(&Address::Tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))), config).await?;
    Ok(Client::connect(&server.urls.first().context("the server has no listener")?.1).await?)
}
