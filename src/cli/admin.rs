//! `cellhost ps` and `cellhost kill`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use bytesize::ByteSize;

use super::remote::Remote;

#[derive(clap::Args)]
pub struct KillArgs {
    /// The cell, as `cellhost ps` numbers it
    id: u64,
    #[command(flatten)]
    remote: Remote,
}

pub async fn ps(remote: Remote) -> anyhow::Result<ExitCode> {
    let cells = remote.connect().await?.list_cells().await?;
    let header = ["ID", "CALLER", "EXECUTION", "AGE", "CPU", "MEMORY", "WAITS FOR"].map(String::from);
    // Callers choose these texts, and must not get to write to the operator's terminal.
    let shown = |text: &str| if text.is_empty() { "-".into() } else { text.escape_debug().to_string() };
    let rows = cells.iter().map(|cell| {
        let [age, cpu] = [cell.age, cell.cpu_time].map(|time| format!("{:.1}s", time.as_secs_f64()));
        let memory = ByteSize(cell.memory_bytes).to_string();
        [cell.id.to_string(), shown(&cell.caller), shown(&cell.execution_id), age, cpu, memory, shown(&cell.waits_for)]
    });
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    let widths: [usize; 7] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or_default());
    let mut stdout = io::stdout().lock();
    for row in rows {
        let line: String = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  ")).collect();
        writeln!(stdout, "{}", line.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn kill(args: KillArgs) -> anyhow::Result<ExitCode> {
    args.remote.connect().await?.kill_cell(args.id).await?;
    Ok(ExitCode::SUCCESS)
}
