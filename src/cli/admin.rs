//! `cellhost ps` and `cellhost kill`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use bytesize::ByteSize;
use cellhost::client::{Code, Error};

use super::{remote::Remote, table};

#[derive(clap::Args)]
pub struct KillArgs {
    /// The id of a cell or a turn, as `cellhost ps` shows it, or of a run, as `cellhost runs --all` does
    #[arg(value_parser = victim)]
    id: Victim,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone)]
enum Victim {
    Cell(u64),
    TurnOrRun(uuid::Uuid),
}

fn victim(id: &str) -> Result<Victim, &'static str> {
    id.parse()
        .map(Victim::Cell)
        .or(id.parse().map(Victim::TurnOrRun))
        .map_err(|_| "expected a cell's number or the UUID of a turn or a run")
}

pub async fn ps(remote: Remote) -> anyhow::Result<ExitCode> {
    let client = remote.connect().await?;
    let (cells, turns) = (client.list_cells().await?, client.list_live_turns().await?);
    let rows = cells.into_iter().map(|cell| {
        let [age, cpu] = [cell.age, cell.cpu_time].map(|time| format!("{:.1}s", time.as_secs_f64()));
        let memory = ByteSize(cell.memory_bytes).to_string();
        [cell.id.to_string(), cell.caller, cell.execution_id, age, cpu, memory, cell.waits_for]
    });
    table::print(["ID", "CALLER", "EXECUTION", "AGE", "CPU", "MEMORY", "WAITS FOR"], rows)?;
    if !turns.is_empty() {
        let rows = turns.into_iter().map(|turn| {
            let age = format!("{:.1}s", turn.age.as_secs_f64());
            [turn.id, turn.caller, age, turn.model, turn.total_tokens.to_string(), turn.waits_for]
        });
        writeln!(io::stdout())?;
        table::print(["TURN", "CALLER", "AGE", "MODEL", "TOKENS", "WAITS FOR"], rows)?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn kill(args: KillArgs) -> anyhow::Result<ExitCode> {
    let client = args.remote.connect().await?;
    match args.id {
        Victim::Cell(id) => client.kill_cell(id).await?,
        Victim::TurnOrRun(id) => match client.kill_turn(id.to_string()).await {
            Err(Error::Refused(refusal)) if refusal.code == Code::NOT_FOUND => client.kill_run(id.to_string()).await?,
            killed => killed?,
        },
    }
    Ok(ExitCode::SUCCESS)
}
