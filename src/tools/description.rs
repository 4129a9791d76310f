//! What a model is told about `exec`: the rules of a cell, and as much about the tools as fits.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Catalog, Declarations, Detail};
use crate::{content::BYTES_PER_TOKEN, refusal::Refusal};

const RULES: &str = include_str!("rules.txt");
const GLOBALS: &str = include_str!("globals.d.ts");
const ANY_TOOL: &str = "declare const tools: Record<string, (input?: unknown) => Promise<any>>;";
const BRIEF: &str = "\nThese declarations are shortened. Print describeTool(name) for all that is known of a tool.\n";

const DEFAULT_TOKENS: u64 = 10_000;
/// No model has room for more, and it bounds the work of a request.
const MOST_TOKENS: u64 = 2_000_000;
/// When the declarations do not fit, the model will search, and a longer index would not spare it that.
const INDEX_TOKENS: usize = 1400;
/// Enough for the rules and the shortest index.
const LEAST_TOKENS: u64 = 600;

pub struct Description {
    pub text: String,
    /// The TypeScript in that text.
    pub declarations: String,
    pub declares_tools: bool,
}

impl Description {
    pub fn of(catalog: &Catalog, max_tokens: Option<u64>) -> Result<Self, Refusal> {
        let tokens = max_tokens.unwrap_or(DEFAULT_TOKENS).min(MOST_TOKENS);
        if tokens < LEAST_TOKENS {
            return Err(Refusal::invalid(
                "max_tokens",
                format_args!("must be at least {LEAST_TOKENS}, for the rules of a cell"),
            ));
        }
        let bytes = tokens as usize * BYTES_PER_TOKEN;
        let declared = [(Detail::Full, ""), (Detail::Brief, BRIEF)].into_iter().find_map(|(detail, remark)| {
            let room = bytes.saturating_sub(Self::new("", remark, true).text.len());
            Some(Self::new(&Declarations::of(catalog.signatures(), detail, room)?, remark, true))
        });
        Ok(declared.unwrap_or_else(|| {
            let room =
                bytes.min(INDEX_TOKENS * BYTES_PER_TOKEN).saturating_sub(Self::new(ANY_TOOL, "", false).text.len());
            Self::new(ANY_TOOL, &index(catalog, room), false)
        }))
    }

    fn new(tools: &str, remark: &str, declares_tools: bool) -> Self {
        let declarations = format!("{GLOBALS}{tools}\n");
        Self { text: format!("{RULES}\n```ts\n{declarations}```\n{remark}"), declarations, declares_tools }
    }

    pub fn tokens(&self) -> usize {
        self.text.len().div_ceil(BYTES_PER_TOKEN)
    }
}

/// Every name or, if they do not fit, the largest groups of names with the same start.
fn index(catalog: &Catalog, room: usize) -> String {
    let identifiers = catalog.identifiers();
    let names: Vec<_> = identifiers.lines().collect();
    let mut text = format!(
        "\nThere are {} tools, too many to declare. Before you call one, run a script such as \
         `for (const t of searchTools(\"create issue\", 3)) text(describeTool(t.name))`.\n",
        names.len()
    );
    let all = format!("Their names: {}\n", names.join(", "));
    if text.len() + all.len() <= room {
        return text + &all;
    }
    let mut groups = BTreeMap::<_, usize>::new();
    for name in names {
        let namespace = name.rfind("__").map(|end| end + 2).or_else(|| Some(name.find('_')? + 1));
        *groups.entry(&name[..namespace.unwrap_or(name.len())]).or_default() += 1;
    }
    let mut groups: Vec<_> = groups.into_iter().filter(|&(_, count)| count > 1).collect();
    groups.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    for (index, (start, count)) in groups.into_iter().enumerate() {
        let entry = format!("{}{start}* ({count})", if index == 0 { "Among them: " } else { ", " });
        if text.len() + entry.len() > room {
            break;
        }
        text += &entry;
    }
    text
}

/// For a model that calls `exec` as a function.
pub fn exec_input_schema() -> Value {
    json!({
        "type": "object",
        "properties": { "source": { "type": "string", "description": "The JavaScript to run" } },
        "required": ["source"],
        "additionalProperties": false,
    })
}
