//! The TOML config file. Its keys are the names of the flags, and its values become the flags' defaults. Each setting
//! is therefore declared and checked only once, and flags and environment variables override the file.

use std::{
    collections::HashMap,
    error::Error,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use clap::{Arg, ArgAction, Command};
use serde::{Deserialize, de::DeserializeOwned};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{
    agent_settings::CallersTurns,
    mcp_settings::McpTables,
    rule_settings::RuleTables,
    settings::{count, size, time},
};
use crate::{
    admission::Quotas,
    calls::{Effect, Rule},
    plumbing::text_file,
    telemetry::trace_endpoint,
    upstreams::config::{Entry, Grant},
};

#[derive(Default)]
pub struct ConfigFile {
    /// The file's values, keyed by flag name.
    values: HashMap<String, Vec<String>>,
    pub quotas_by_caller: HashMap<String, Quotas>,
    pub turns_by_caller: HashMap<String, CallersTurns>,
    pub mcp: McpTables,
    pub rules: RuleTables,
}

struct ConfigText<'a> {
    path: &'a Path,
    text: &'a str,
}

impl ConfigFile {
    pub fn read(path: &Path, flags: &[&Arg]) -> anyhow::Result<Self> {
        let text = text_file::read(path)?;
        let source = ConfigText { path, text: &text };
        let table =
            DeTable::parse(&text).map_err(|error| source.error(error.span().unwrap_or_default(), error.message()))?;
        let mut file = Self::default();
        for (key, value) in table.get_ref() {
            if key.get_ref() == "callers" {
                for (name, settings) in source.table(value, "[callers.NAME]")? {
                    file.add_caller(&source, name.get_ref(), settings)?;
                }
                continue;
            }
            if key.get_ref() == "rules" {
                file.rules.hosts = source.rules(value)?;
                continue;
            }
            if key.get_ref().replace('-', "_") == "mcp_servers" {
                for (name, entry) in source.table(value, "[mcp_servers.NAME]")? {
                    file.mcp.servers.push(source.mcp_server(name.get_ref(), entry)?);
                }
                continue;
            }
            let flag = source.flag(key, flags)?;
            let values = source
                .values(flag, value)
                .map_err(|problem| source.error(value.span(), format!("{}: {problem}", key.get_ref())))?;
            // A flag adds to these lists. To replace them would drop a guard.
            if let Some(patterns) = file.rules.list_named(key.get_ref()) {
                let parsed: Result<Vec<_>, _> =
                    values.iter().flat_map(|text| text.split(',')).map(str::parse).collect();
                *patterns = parsed.map_err(|problem| source.error(value.span(), problem))?;
            } else if file.values.insert(flag.get_id().to_string(), values).is_some() {
                return Err(source.error(key.span(), format!("{} is set twice", key.get_ref())));
            }
        }
        Ok(file)
    }

    fn add_caller(&mut self, source: &ConfigText<'_>, name: &str, table: &Spanned<DeValue<'_>>) -> anyhow::Result<()> {
        let quotas = self.quotas_by_caller.entry(name.into()).or_default();
        let turns = self.turns_by_caller.entry(name.into()).or_default();
        for (key, value) in source.table(table, "[callers.NAME]")? {
            let at_value = |problem: String| source.error(value.span(), format!("{}: {problem}", key.get_ref()));
            let number = |parse: fn(&str) -> Result<usize, String>| {
                scalar(value.get_ref())
                    .map_err(|error| error.to_string())
                    .and_then(|text| parse(&text))
                    .map(Some)
                    .map_err(at_value)
            };
            match &*key.get_ref().replace('-', "_") {
                "max_sessions" => quotas.sessions = number(count)?,
                "max_cells" => quotas.cells = number(count)?,
                "max_memory" => quotas.memory_bytes = number(size)?,
                "max_turns" => quotas.turns = number(count)?,
                "max_tokens" => turns.tokens = number(count)?,
                "token_period" => turns.token_period = Some(time(&source.parse::<String>(value)?).map_err(at_value)?),
                "allow_folder" => {
                    turns.folders =
                        Some(source.list::<String>(value)?.iter().map(|path| source.beside(path)).collect());
                }
                "allow_sandbox" => turns.sandboxes = Some(source.list(value)?),
                "allow_tool" => turns.features = Some(source.list(value)?),
                "allow_model" => turns.models = Some(source.list(value)?),
                "allow_approvals" => turns.approvals = Some(source.parse(value)?),
                "allow_codex_mcp" => turns.codex_mcp = Some(source.parse(value)?),
                "allow_mcp" => {
                    let grants: Result<Vec<Grant>, _> =
                        source.parse::<Vec<String>>(value)?.iter().map(|text| text.parse()).collect();
                    self.mcp.grants_by_caller.insert(name.into(), grants.map_err(at_value)?);
                }
                "rules" => drop(self.rules.by_caller.insert(name.into(), source.rules(value)?)),
                other => {
                    let known = "max_sessions, max_cells, max_memory, max_turns, max_tokens, token_period, \
                        allow_folder, allow_sandbox, allow_tool, allow_model, allow_approvals, allow_codex_mcp, \
                        allow_mcp and rules";
                    return Err(source.error(key.span(), format!("a caller has no setting {other:?}, only {known}")));
                }
            }
        }
        Ok(())
    }

    /// Makes the file's values the defaults of `command`. Settings that `command` has no flag for are skipped.
    pub fn apply(&self, command: Command) -> Command {
        command.mut_args(|flag| match self.values.get(flag.get_id().as_str()) {
            Some(values) => flag.default_values(values.clone()),
            None => flag,
        })
    }
}

impl ConfigText<'_> {
    fn error(&self, span: Range<usize>, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}, line {}: {problem}", self.path.display(), self.line(span))
    }

    fn line(&self, span: Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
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
            let is_path = matches!(kind, "FILE" | "FOLDER")
                || (kind == "PATH" && text.contains('/'))
                || (kind == "FILE|URL" && !text.contains("://"));
            Ok(if is_path { self.beside(&text).to_string_lossy().into() } else { text })
        });
        checked.collect()
    }

    /// Resolves a relative path against the folder of the config file.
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

    /// As with a flag that may be repeated, one value may stand for a list of one.
    fn list<T: DeserializeOwned>(&self, value: &Spanned<DeValue<'_>>) -> anyhow::Result<Vec<T>> {
        if value.get_ref().is_array() { self.parse(value) } else { Ok(vec![self.parse(value)?]) }
    }

    fn mcp_server(&self, name: &str, table: &Spanned<DeValue<'_>>) -> anyhow::Result<Entry> {
        let lines = self
            .table(table, "[mcp_servers.NAME]")?
            .keys()
            .map(|key| (key.get_ref().to_string(), self.line(key.span())))
            .collect();
        let (inputs, lists) = Default::default();
        Ok(Entry {
            name: name.into(),
            value: self.parse(table)?,
            file: self.path.into(),
            lines,
            is_strict: true,
            inputs,
            lists,
        })
    }

    fn rules(&self, list: &Spanned<DeValue<'_>>) -> anyhow::Result<Vec<Rule>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Written {
            tools: Spanned<String>,
            when: Option<Spanned<String>>,
            then: Effect,
        }
        let tables = list
            .get_ref()
            .as_array()
            .ok_or_else(|| self.error(list.span(), "expected a list of tables, as in [[rules]]"))?;
        let rules = tables.iter().map(|table| {
            let Written { tools, when, then } = self.parse(table)?;
            let when = when.map(|when| {
                when.get_ref().parse().map_err(|problem| self.error(when.span(), format!("when: {problem}")))
            });
            Ok(Rule {
                name: format!("{}:{}", self.path.file_name().unwrap_or_default().display(), self.line(table.span()))
                    .into(),
                tools: tools
                    .get_ref()
                    .parse()
                    .map_err(|problem| self.error(tools.span(), format!("tools: {problem}")))?,
                when: when.transpose()?,
                then,
            })
        });
        rules.collect()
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
