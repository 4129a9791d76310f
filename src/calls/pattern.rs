//! The names by which a rule picks tools.

use std::{fmt, str::FromStr};

use cellhost_catalog::{Tool, identifier};

use crate::plumbing::wildcard::is_match;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Every tool that is not marked read-only.
    Writes,
    /// `SERVER/TOOL`, in which `*` stands for any text.
    Names(String),
}

/// The ways in which a tool's `SERVER/TOOL` may be written: as listed, and as scripts spell each part.
pub struct Spellings(Vec<String>);

impl Spellings {
    pub fn of(tool: &Tool) -> Self {
        let server = tool.namespace.as_deref().unwrap_or_default();
        let (spelled_server, spelled_tool): (String, String) =
            (identifier(server).collect(), identifier(&format!("_{}", tool.name)).skip(1).collect());
        let mut spellings = vec![format!("{server}/{}", tool.name)];
        if spelled_server != server || spelled_tool != tool.name {
            let pairs = [(&*spelled_server, &*spelled_tool), (server, &spelled_tool), (&spelled_server, &tool.name)];
            spellings.extend(pairs.map(|(server, tool)| format!("{server}/{tool}")));
        }
        Self(spellings)
    }

    pub fn listed(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }
}

impl Pattern {
    pub fn matches(&self, names: &Spellings, is_read_only: impl FnOnce() -> bool) -> bool {
        match self {
            Self::Writes => !is_read_only(),
            Self::Names(pattern) => names.0.iter().any(|name| is_match(pattern, name)),
        }
    }

    /// Whether some tool of this server could match.
    pub fn may_reach(&self, server: &str) -> bool {
        let Self::Names(pattern) = self else { return true };
        let (fixed, has_star) = pattern.split_once('*').map_or((&**pattern, false), |(fixed, _)| (fixed, true));
        [format!("{server}/"), identifier(server).chain(['/']).collect()]
            .iter()
            .any(|start| fixed.starts_with(start) || (has_star && start.starts_with(fixed)))
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("expected SERVER/TOOL, which may hold *, or writes"),
            "writes" => Ok(Self::Writes),
            names => Ok(Self::Names(names.into())),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if let Self::Names(names) = self { names } else { "writes" })
    }
}
