//! What the operator says of MCP servers, and of who may use them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    env,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use tracing::warn;
use url::Url;

use super::{ALL_SERVERS, process};
use crate::limits::MAX_ID_BYTES;

#[derive(Default)]
pub struct Config {
    pub servers: BTreeMap<String, Arc<Spec>>,
    /// For callers without a list of their own.
    pub grants: Vec<Grant>,
    pub grants_by_caller: HashMap<String, Vec<Grant>>,
    pub connections: usize,
    pub timeouts: Timeouts,
}

#[derive(Clone, Copy, Default)]
pub struct Timeouts {
    pub start: Duration,
    pub call: Duration,
    pub idle: Duration,
}

impl Config {
    pub fn grants_of(&self, caller: &str) -> &[Grant] {
        self.grants_by_caller.get(caller).unwrap_or(&self.grants)
    }

    pub fn lists_this_process(&self) -> bool {
        self.servers
            .values()
            .any(|spec| matches!(&**spec, Spec::Stdio { listed_in, .. } if process::is_listed_in(listed_in)))
    }

    /// A misspelt name would otherwise show only as a refusal to some caller.
    pub fn check_grants(&self, listed: &HashSet<String>) -> anyhow::Result<()> {
        for Grant { server, .. } in self.grants.iter().chain(self.grants_by_caller.values().flatten()) {
            ensure!(
                server == ALL_SERVERS || listed.contains(server),
                "the MCP server {server:?} is allowed, but not listed"
            );
        }
        Ok(())
    }
}

/// `*`, `SERVER` or `SERVER/TOOL`.
#[derive(Clone, Debug)]
pub struct Grant {
    server: String,
    tool: Option<String>,
}

impl Grant {
    pub fn everything() -> Self {
        Self { server: ALL_SERVERS.into(), tool: None }
    }

    pub(super) fn reaches(&self, server: &str) -> bool {
        self.server == ALL_SERVERS || self.server == server
    }

    pub(super) fn covers(&self, server: &str, tool: &str) -> bool {
        self.reaches(server) && self.tool.as_ref().is_none_or(|allowed| allowed == tool)
    }
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (server, tool) = text.split_once('/').map_or((text, None), |(server, tool)| (server, Some(tool)));
        if server.is_empty() || tool == Some("") {
            return Err("expected *, SERVER or SERVER/TOOL".into());
        }
        Ok(Self { server: server.into(), tool: tool.filter(|tool| *tool != "*").map(Into::into) })
    }
}

pub enum Spec {
    Stdio {
        command: PathBuf,
        args: Vec<String>,
        env: BTreeMap<String, String>,
        cwd: Option<PathBuf>,
        listed_in: PathBuf,
    },
    Http {
        url: Url,
        headers: HashMap<HeaderName, HeaderValue>,
    },
}

/// A server as a file lists it, in the words that MCP clients share.
#[derive(Deserialize)]
pub struct Entry {
    r#type: Option<String>,
    command: Option<String>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    #[serde(alias = "httpUrl", alias = "serverUrl")]
    url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    disabled: bool,
    enabled: Option<bool>,
}

impl Entry {
    pub const KEYS: [&str; 9] = ["type", "command", "args", "env", "cwd", "url", "headers", "disabled", "enabled"];

    /// `None` for a server that is not to be used.
    pub fn resolve(self, name: &str, file: &Path) -> anyhow::Result<Option<Spec>> {
        if self.disabled || self.enabled == Some(false) {
            return Ok(None);
        }
        if let Some(kind @ ("sse" | "ws")) = self.r#type.as_deref() {
            warn!(
                "leaving out the MCP server {name:?}: its type is {kind}, and only stdio and streamable HTTP are spoken"
            );
            return Ok(None);
        }
        ensure!(
            (1..=MAX_ID_BYTES).contains(&name.len()) && name != ALL_SERVERS && !name.contains('/'),
            "its name must be of 1 to {MAX_ID_BYTES} bytes, without /"
        );
        let beside = |path: String| std::path::absolute(file.with_file_name(path));
        Ok(Some(match (self.command.as_deref().map(expand), self.url.as_deref().map(expand)) {
            (Some(command), None) if !command.is_empty() => Spec::Stdio {
                command: if command.contains('/') { beside(command)? } else { command.into() },
                args: self.args.iter().map(|argument| expand(argument)).collect(),
                env: self.env.into_iter().map(|(name, value)| (name, expand(&value))).collect(),
                cwd: self.cwd.as_deref().map(expand).map(beside).transpose()?,
                listed_in: file.canonicalize().unwrap_or_else(|_| file.into()),
            },
            (None, Some(url)) => {
                let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
                let headers = self.headers.iter().map(|(name, value)| header(name, &expand(value)));
                Spec::Http {
                    url: url.context("its url must start with http:// or https://")?,
                    headers: headers.collect::<Result<_, _>>()?,
                }
            }
            _ => bail!("it needs either a command or a url"),
        }))
    }
}

fn header(name: &str, value: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let mut value =
        HeaderValue::from_str(value).with_context(|| format!("its header {name:?} must be one line of text"))?;
    value.set_sensitive(true);
    Ok((name.parse().with_context(|| format!("{name:?} is not a header's name"))?, value))
}

/// Fills in `${NAME}` and `${NAME:-default}`. Any other stays as it is, since it may be meant for a shell.
fn expand(text: &str) -> String {
    let mut pieces = text.split("${");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let filled = piece.split_once('}').and_then(|(inside, after)| {
            let (name, default) =
                inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
            Some(env::var(name).ok().or(default.map(Into::into))? + after)
        });
        expanded += &filled.unwrap_or_else(|| format!("${{{piece}"));
    }
    expanded
}
