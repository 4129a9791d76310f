//! The flags for rules and the audit log.

use std::{
    collections::{HashMap, HashSet},
    env,
    path::PathBuf,
    sync::Arc,
};

use anyhow::anyhow;
use tracing::warn;

use crate::calls::{Audit, CallPolicy, Pattern, Rule, RuleFlags, Rules};

#[derive(clap::Args)]
#[command(next_help_heading = "Rules and audit")]
pub struct RuleSettings {
    /// Ask for an approval before calling these tools: SERVER/TOOL, which may hold *, or `writes` for every tool that
    /// is not marked read-only
    #[arg(long, env = "CELLHOST_ASK", value_name = "TOOLS", value_delimiter = ',')]
    ask: Vec<Pattern>,
    /// Call these tools without asking, unless --ask names them. It makes exceptions to asking about writes
    #[arg(long, env = "CELLHOST_ALLOW", value_name = "TOOLS", value_delimiter = ',')]
    allow: Vec<Pattern>,
    /// Never call these tools, whatever other rules say
    #[arg(long, env = "CELLHOST_DENY", value_name = "TOOLS", value_delimiter = ',')]
    deny: Vec<Pattern>,
    /// Add a JSON line to this file for each call, decision, refusal and turn
    #[arg(long, env = "CELLHOST_AUDIT_LOG", value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Put each call's input in the audit log, and not only its digest
    #[arg(long, env = "CELLHOST_AUDIT_INPUTS")]
    audit_inputs: bool,
}

/// The rules in the config file.
#[derive(Default)]
pub struct RuleTables {
    pub hosts: Vec<Rule>,
    pub by_caller: HashMap<String, Vec<Rule>>,
    flags: RuleFlags,
}

impl RuleTables {
    pub fn list_named(&mut self, key: &str) -> Option<&mut Vec<Pattern>> {
        match key {
            "ask" => Some(&mut self.flags.ask),
            "allow" => Some(&mut self.flags.allow),
            "deny" => Some(&mut self.flags.deny),
            _ => None,
        }
    }
}

/// The patterns of the flag, the variable and the file together. The parser skips the variable if the flag is given.
fn joined(given: Vec<Pattern>, variable: &str, in_file: Vec<Pattern>) -> anyhow::Result<Vec<Pattern>> {
    let text = env::var(variable).unwrap_or_default();
    let in_variable: Result<Vec<Pattern>, _> = text.split_terminator(',').map(str::parse).collect();
    let in_variable = in_variable.map_err(|problem| anyhow!("{variable}: {problem}"))?;
    let mut seen = HashSet::new();
    Ok(given.into_iter().chain(in_variable).chain(in_file).filter(|pattern| seen.insert(pattern.to_string())).collect())
}

impl RuleSettings {
    /// The audit log, and a glob for its rotated copies.
    pub fn files(&self) -> Vec<PathBuf> {
        let logs = self.audit_log.iter().filter(|log| log.is_file() || !log.exists());
        logs.flat_map(|log| [log.clone(), format!("{}[.-]*", log.display()).into()]).collect()
    }

    pub fn into_policy(self, RuleTables { hosts, by_caller, flags }: RuleTables) -> anyhow::Result<CallPolicy> {
        let flags = RuleFlags {
            deny: joined(self.deny, "CELLHOST_DENY", flags.deny)?,
            ask: joined(self.ask, "CELLHOST_ASK", flags.ask)?,
            allow: joined(self.allow, "CELLHOST_ALLOW", flags.allow)?,
        };
        if self.audit_inputs && self.audit_log.is_none() {
            warn!("--audit-inputs has no effect without --audit-log");
        }
        Ok(CallPolicy {
            rules: Arc::new(Rules::new(flags, by_caller, hosts)),
            audit: self.audit_log.map(|path| Audit::open(&path, self.audit_inputs)).transpose()?,
        })
    }
}
