//! `cellhost approvals`. It opens the ledger itself, since `cellhost mcp` has no server to ask.

use std::{process::ExitCode, time::UNIX_EPOCH};

use anyhow::ensure;
use cellhost_frames::text::visible;

use super::{ledger_settings::LedgerLocation, table};
use crate::{
    ledger::{LastingApproval, Ledger},
    plumbing::wildcard::is_match,
};

#[derive(clap::Args)]
pub struct Args {
    /// Ask about these tools again: SERVER/TOOL, which may hold *
    #[arg(long, value_name = "TOOLS")]
    revoke: Option<String>,
    /// Only this caller's approvals
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    #[command(flatten)]
    location: LedgerLocation,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let ledger = Ledger::new(args.location.into_options(None), Default::default())?;
    let mut approvals = ledger.approvals().await?;
    approvals.retain(|(approval, _)| args.caller.as_ref().is_none_or(|caller| *caller == approval.caller));
    let Some(pattern) = args.revoke else {
        let rows = approvals.into_iter().map(|(approval, given)| {
            [name_of(&approval), approval.caller, humantime::format_rfc3339_seconds(UNIX_EPOCH + given).to_string()]
        });
        table::print(["TOOL", "CALLER", "GIVEN"], rows)?;
        return Ok(ExitCode::SUCCESS);
    };
    approvals.retain(|(approval, _)| is_match(&pattern, &name_of(approval)));
    ensure!(!approvals.is_empty(), "no approval in {} matches {pattern:?}", ledger.describe());
    for (approval, _) in approvals {
        ledger.revoke(&approval).await?;
        eprintln!("revoked {}", visible(&name_of(&approval)));
    }
    Ok(ExitCode::SUCCESS)
}

fn name_of(approval: &LastingApproval) -> String {
    format!("{}/{}", approval.server_name, approval.tool)
}
