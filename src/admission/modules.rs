//! The ES modules that a caller or the operator supplies to scripts.

use std::{collections::BTreeMap, sync::Arc};

use cellhost_frames::{Answer, Limit, MIB, text::quote};
use cellhost_sandbox::{Allowance, Held};

use super::refusal::{MAX_ID_BYTES, Refusal};

const MOST_MODULES: usize = 1000;
pub const MODULE_BYTES: usize = 16 * MIB;

/// A clone shares the sources.
#[derive(Clone, Debug, Default)]
pub struct Modules(Option<Arc<Held<Sources>>>);

#[derive(Debug)]
struct Sources {
    by_name: BTreeMap<String, Arc<str>>,
    /// One a line.
    names: Arc<str>,
}

impl Modules {
    /// These and `more`, which win where a name is in both.
    pub fn with(&self, more: BTreeMap<String, String>, payer: &Allowance) -> Result<Self, Refusal> {
        if more.is_empty() {
            return Ok(self.clone());
        }
        let bytes = more.iter().map(|(name, source)| name.len() + source.len()).sum();
        let too_many = (more.len() > MOST_MODULES).then_some(Limit::ModuleCount(MOST_MODULES));
        if let Some(limit) = too_many.or((bytes > MODULE_BYTES).then_some(Limit::ModuleSize(MODULE_BYTES))) {
            return Err(Refusal::TooLarge { field: "modules".into(), limit });
        }
        more.keys().try_for_each(|name| check_name(name))?;
        let mut by_name = self.0.as_ref().map(|known| known.by_name.clone()).unwrap_or_default();
        by_name.extend(more.into_iter().map(|(name, source)| (name, source.into())));
        let names = Vec::from_iter(by_name.keys().map(String::as_str)).join("\n").into();
        Ok(Self(Some(Arc::new(payer.hold(Sources { by_name, names }, bytes)))))
    }

    pub fn answer(&self, name: &str) -> Answer {
        let source = self.0.as_ref().and_then(|sources| sources.by_name.get(name)).cloned();
        Answer::Module { source, names: self.0.as_ref().map(|sources| sources.names.clone()).unwrap_or_default() }
    }

    /// The sentence that tells a model of them.
    pub fn remark(&self) -> Option<String> {
        Some(format!("A script can import these modules: {}.", self.0.as_ref()?.names.replace('\n', ", ")))
    }

    /// Those that a script may load: whose names it quotes, or one of those does.
    pub fn named_in(&self, script: &str) -> BTreeMap<String, String> {
        let (mut named, mut unread) = (BTreeMap::new(), vec![script]);
        while let Some((source, sources)) = unread.pop().zip(self.0.as_ref()) {
            let quoted = source.split(['"', '\'', '`']).filter_map(|text| sources.by_name.get_key_value(text));
            for (name, source) in quoted {
                if !named.contains_key(name) {
                    named.insert(name.clone(), source.to_string());
                    unread.push(source);
                }
            }
        }
        named
    }
}

fn check_name(name: &str) -> Result<(), Refusal> {
    let problem = if name.is_empty() || name.len() > MAX_ID_BYTES {
        format!("must have a name of 1 to {MAX_ID_BYTES} bytes")
    } else if name.contains(|c: char| c.is_whitespace() || c.is_control() || matches!(c, '"' | '\'' | '`')) {
        "must have a name without whitespace or quotes".into()
    } else if matches!(name, "zlib" | "node:zlib") {
        "has the name of a module that scripts have already".into()
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(format!("modules[{}]", quote(name)), problem))
}
