//! `cellhost import`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;

use super::ledger_settings::LedgerLocation;
use crate::{
    app_server::home,
    codex_import,
    ledger::{Ledger, turns::TurnStore},
};

#[derive(clap::Args)]
pub struct Args {
    /// The CODEX_HOME of a host that has been stopped for good. It is only read
    #[arg(value_name = "CODEX_HOME")]
    home: PathBuf,
    #[command(flatten)]
    location: LedgerLocation,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let own_home = home::of_own_codex()?;
    let options = args.location.into_options(own_home.clone());
    anyhow::ensure!(
        options.location.is_given() || own_home.is_some(),
        "CODEX_HOME is not a folder; set it, or give --ledger"
    );
    let ledger = Ledger::new(options, Default::default())?;
    ledger.check().await.context("opening the ledger")?;
    // No host has changed these conversations yet, so the retention of any host applies to them.
    let store = TurnStore::open(ledger.clone(), "", None).await?;
    let count = codex_import::from_folder(&store, &args.home).await?;
    println!("imported {count} conversations into {}", ledger.describe());
    Ok(ExitCode::SUCCESS)
}
