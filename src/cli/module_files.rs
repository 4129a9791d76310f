//! The flag `--module`.

use std::{collections::BTreeMap, fs::File, io::Read, path::PathBuf};

use anyhow::{Context, ensure};
use cellhost_frames::Limit;

use crate::{admission::MODULE_BYTES, plumbing::text_file};

#[derive(clap::Args)]
pub struct ModuleFiles {
    /// Lets scripts import NAME, which is the ES module in FILE
    #[arg(long, env = "CELLHOST_MODULE", value_name = "NAME=FILE", value_parser = named_file)]
    module: Vec<(String, PathBuf)>,
}

fn named_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, file)| !name.is_empty() && !file.is_empty());
    parts.map(|(name, file)| (name.into(), file.into())).ok_or("expected NAME=FILE")
}

impl ModuleFiles {
    /// The sources by name.
    pub fn read(self) -> anyhow::Result<BTreeMap<String, String>> {
        let mut sources = BTreeMap::new();
        for (name, file) in self.module {
            let read = || {
                let mut content = Vec::new();
                File::open(&file)?.take(MODULE_BYTES as u64 + 1).read_to_end(&mut content)?;
                text_file::decode(content, Limit::ModuleSize, MODULE_BYTES)
            };
            let source = read().with_context(|| format!("reading {}", file.display()))?;
            ensure!(sources.insert(name.clone(), source).is_none(), "--module gives {name} twice");
        }
        Ok(sources)
    }
}
