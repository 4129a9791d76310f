//! The keys of one table in a config file. Each is taken out as it is read, so what is left has had no effect.

use std::{collections::HashMap, fmt::Display};

use anyhow::anyhow;
use serde_json::{Map, Value};
use tracing::warn;

pub struct Fields {
    /// The file and the server, for messages.
    pub place: String,
    pub values: Map<String, Value>,
    /// The line of each key, if the file's parser tells.
    pub lines: HashMap<String, usize>,
    /// The keys that have been asked for.
    pub known: Vec<&'static str>,
}

/// Clients write the same key as `disabledTools`, `disabled_tools` or `DISABLED-TOOLS`.
fn plain(key: &str) -> String {
    key.replace(['_', '-'], "").to_lowercase()
}

/// A number or a boolean stands for its text.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

impl Fields {
    pub fn warn(&self, problem: impl Display) {
        warn!("{}: {problem}", self.place);
    }

    pub fn take_if(&mut self, key: &'static str, wanted: impl Fn(&Value) -> bool) -> Option<Value> {
        self.take_with(key, wanted).map(|(_, value)| value)
    }

    pub fn text(&mut self, key: &'static str) -> anyhow::Result<Option<String>> {
        self.read(key, "a string", scalar)
    }

    pub fn number(&mut self, key: &'static str) -> anyhow::Result<Option<f64>> {
        self.read(key, "a number", |value| scalar(value)?.parse().ok())
    }

    pub fn flag(&mut self, key: &'static str) -> anyhow::Result<Option<bool>> {
        self.read(key, "true or false", |value| scalar(value)?.to_lowercase().parse().ok())
    }

    pub fn list(&mut self, key: &'static str) -> anyhow::Result<Option<Vec<String>>> {
        self.read(key, "a list of strings", |value| value.as_array()?.iter().map(scalar).collect())
    }

    /// A list, or one string with commas or spaces between the names.
    pub fn names(&mut self, key: &'static str) -> anyhow::Result<Option<Vec<String>>> {
        match self.take_if(key, Value::is_string) {
            Some(Value::String(names)) => {
                Ok(Some(names.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect()))
            }
            _ => self.list(key),
        }
    }

    /// A name whose value is `null` is left out.
    pub fn pairs(&mut self, key: &'static str) -> anyhow::Result<Vec<(String, String)>> {
        let pairs = self.read(key, "a table of strings", |value| {
            let set = value.as_object()?.iter().filter(|(_, value)| !value.is_null());
            set.map(|(name, value)| Some((name.clone(), scalar(value)?))).collect()
        });
        Ok(pairs?.unwrap_or_default())
    }

    pub fn table(&mut self, key: &'static str) -> Option<Self> {
        let Some(Value::Object(values)) = self.take_if(key, Value::is_object) else { return None };
        Some(Self { place: format!("{}, in {key}", self.place), values, lines: HashMap::new(), known: Vec::new() })
    }

    /// Warns of the keys that are left. If `is_strict`, one that looks like a slip of the pen is an error.
    pub fn finish(&self, is_strict: bool) -> anyhow::Result<()> {
        let is_empty = |value: &Value| {
            value.is_null()
                || value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(Map::is_empty)
        };
        for (key, _) in self.values.iter().filter(|(_, value)| !is_empty(value)) {
            let is_near = |known: &&&str| {
                (1..=2).contains(&strsim::damerau_levenshtein(&plain(known), &plain(key))) && key.len() > 3
            };
            match self.known.iter().find(is_near) {
                Some(near) if is_strict => {
                    return Err(self.error(key, format!("is no setting of an MCP server; the nearest is {near}")));
                }
                Some(near) => self.warn(format_args!("the key {key:?} has no effect; the nearest is {near}")),
                None => self.warn(format_args!("the key {key:?} has no effect")),
            }
        }
        Ok(())
    }

    fn take_with(&mut self, key: &'static str, wanted: impl Fn(&Value) -> bool) -> Option<(String, Value)> {
        self.known.push(key);
        let (written, _) = self
            .values
            .iter()
            .find(|(written, value)| plain(written) == plain(key) && !value.is_null() && wanted(value))?;
        self.values.shift_remove_entry(&written.clone())
    }

    fn read<T>(
        &mut self,
        key: &'static str,
        form: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> anyhow::Result<Option<T>> {
        let taken = self.take_with(key, |_| true);
        taken.map(|(key, value)| convert(&value).ok_or_else(|| self.error(&key, format!("must be {form}")))).transpose()
    }

    fn error(&self, key: &str, problem: String) -> anyhow::Error {
        anyhow!("{}{key:?} {problem}", self.lines.get(key).map(|line| format!("line {line}: ")).unwrap_or_default())
    }
}
