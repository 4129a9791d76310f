//! The TOML file. Its keys are the flags' names and its values become their defaults, so each setting
//! is declared and checked once, and flags and variables win over the file.

use std::{
    collections::HashMap,
    error::Error,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use clap::{Arg, ArgAction, Command};
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{
    mcp_settings::McpTables,
    server_settings::trace_endpoint,
    settings::{count, size},
};
use crate::{
    caller::Quotas,
    text_file,
    tools::mcp::{Entry, Grant},
};

#[derive(Default)]
pub struct ConfigFile {
    /// By flag.
    values: HashMap<String, Vec<String>>,
    pub quotas_by_caller: HashMap<String, Quotas>,
    pub mcp: McpTables,
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
}

impl ConfigFile {
    pub fn read(path: &Path, flags: &[&Arg]) -> anyhow::Result<Self> {
        let text = text_file::read(path)?;
        let source = Source { path, text: &text };
        let table =
            DeTable::parse(&text).map_err(|error| source.error(error.span().unwrap_or_default(), error.message()))?;
        let mut file = Self::default();
        for (key, value) in table.get_ref() {
            if key.get_ref() == "callers" {
                for (name, settings) in source.table(value, "[callers.NAME]")? {
                    let (name, (quotas, grants)) = (name.get_ref().to_string(), source.caller(settings)?);
                    file.mcp.grants_by_caller.extend(grants.map(|grants| (name.clone(), grants)));
                    file.quotas_by_caller.insert(name, quotas);
                }
                continue;
            }
            if key.get_ref().replace('-', "_") == "mcp_servers" {
                for (name, entry) in source.table(value, "[mcp_servers.NAME]")? {
                    file.mcp.servers.push((name.get_ref().to_string(), source.mcp_server(entry)?, path.into()));
                }
                continue;
            }
            let flag = source.flag(key, flags)?;
            let values = source
                .values(flag, value)
                .map_err(|problem| source.error(value.span(), format!("{}: {problem}", key.get_ref())))?;
            if file.values.insert(flag.get_id().to_string(), values).is_some() {
                return Err(source.error(key.span(), format!("{} is set twice", key.get_ref())));
            }
        }
        Ok(file)
    }

    /// Settings that `command` does not have are left out.
    pub fn apply(&self, command: Command) -> Command {
        command.mut_args(|flag| match self.values.get(flag.get_id().as_str()) {
            Some(values) => flag.default_values(values.clone()),
            None => flag,
        })
    }
}

impl Source<'_> {
    fn error(&self, span: Range<usize>, problem: impl std::fmt::Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {problem}", self.path.display())
    }

    fn flag<'c>(&self, key: &Spanned<impl AsRef<str>>, flags: &[&'c Arg]) -> anyhow::Result<&'c Arg> {
        let (spelled, flags) =
            (key.get_ref().as_ref(), || flags.iter().copied().filter(|flag| flag.get_id() != "config"));
        flags().find(|flag| flag.get_id() == &spelled.replace('-', "_")).ok_or_else(|| {
            let nearest = flags()
                .map(|flag| flag.get_id().as_str())
                .min_by_key(|name| strsim::damerau_levenshtein(name, spelled));
            self.error(
                key.span(),
                format!("there is no setting {spelled:?}; the nearest is {}", nearest.unwrap_or_default()),
            )
        })
    }

    fn values(&self, flag: &Arg, value: &Spanned<DeValue<'_>>) -> anyhow::Result<Vec<String>> {
        let items = match (value.get_ref(), flag.get_action()) {
            (DeValue::Array(items), ArgAction::Append) => &items[..],
            _ => std::slice::from_ref(value),
        };
        let kind = flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
        let checker =
            Command::new("").no_binary_name(true).arg(Arg::new("value").value_parser(flag.get_value_parser().clone()));
        let checked = items.iter().map(|item| {
            let text = scalar(item.get_ref())?;
            checker.clone().try_get_matches_from(["--", &text]).map_err(|error| {
                let choices: Vec<_> = flag
                    .get_value_parser()
                    .possible_values()
                    .into_iter()
                    .flatten()
                    .map(|value| value.get_name().to_owned())
                    .collect();
                anyhow!(
                    "{}",
                    error
                        .source()
                        .map_or_else(|| format!("expected one of: {}", choices.join(", ")), ToString::to_string)
                )
            })?;
            if flag.get_id() == "otel_trace_exporter" {
                trace_endpoint(&text)?;
            }
            let is_path = matches!(kind, "FILE" | "FOLDER") || (kind == "PATH" && text.contains('/'));
            Ok(if is_path { self.beside(&text).to_string_lossy().into() } else { text })
        });
        checked.collect()
    }

    /// A relative path is relative to the file.
    fn beside(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    fn table<'v, 'i>(&self, value: &'v Spanned<DeValue<'i>>, form: &str) -> anyhow::Result<&'v DeTable<'i>> {
        value.get_ref().as_table().ok_or_else(|| self.error(value.span(), format!("expected a table, as in {form}")))
    }

    fn parse<T: DeserializeOwned>(&self, value: &Spanned<DeValue<'_>>) -> anyhow::Result<T> {
        let parsed = T::deserialize(ValueDeserializer::from(value.clone()));
        parsed.map_err(|error| self.error(error.span().unwrap_or(value.span()), error.message()))
    }

    fn mcp_server(&self, table: &Spanned<DeValue<'_>>) -> anyhow::Result<Entry> {
        match self.table(table, "[mcp_servers.NAME]")?.keys().find(|key| !Entry::KEYS.contains(&&**key.get_ref())) {
            Some(key) => Err(self.error(
                key.span(),
                format!("an MCP server has no setting {:?}, only {}", key.get_ref(), Entry::KEYS.join(", ")),
            )),
            None => self.parse(table),
        }
    }

    fn caller(&self, table: &Spanned<DeValue<'_>>) -> anyhow::Result<(Quotas, Option<Vec<Grant>>)> {
        let (mut quotas, mut grants) = (Quotas::default(), None);
        for (key, value) in self.table(table, "[callers.NAME]")? {
            let (quota, parse): (_, fn(&str) -> _) = match &*key.get_ref().replace('-', "_") {
                "max_sessions" => (&mut quotas.sessions, count),
                "max_cells" => (&mut quotas.cells, count),
                "max_memory" => (&mut quotas.memory_bytes, size),
                "max_turns" => (&mut quotas.turns, count),
                "allow_mcp" => {
                    let parsed: Result<_, _> =
                        self.parse::<Vec<String>>(value)?.iter().map(|text| text.parse()).collect();
                    grants = Some(parsed.map_err(|problem| self.error(value.span(), format!("allow_mcp: {problem}")))?);
                    continue;
                }
                other => {
                    let problem = format!(
                        "a caller has no setting {other:?}, only max_sessions, max_cells, max_memory, max_turns and allow_mcp"
                    );
                    return Err(self.error(key.span(), problem));
                }
            };
            let parsed = scalar(value.get_ref()).and_then(|text| parse(&text).map_err(anyhow::Error::msg));
            *quota = Some(parsed.map_err(|problem| self.error(value.span(), format!("{}: {problem}", key.get_ref())))?);
        }
        Ok((quotas, grants))
    }
}

fn scalar(value: &DeValue<'_>) -> anyhow::Result<String> {
    let text = match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).ok().map(|number| number.to_string())
        }
        _ => None,
    };
    text.context("expected one string, whole number or boolean")
}
