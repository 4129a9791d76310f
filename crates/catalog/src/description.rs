//! What a model is told about `exec`: the rules of a cell, and as much about the tools as fits.

use cellhost_frames::{BYTES_PER_TOKEN, ScriptRules, text::abridge};
use serde_json::{Value, json};

use crate::{
    catalog::Catalog,
    declarations::{Detail, declare_tools},
    overview::overview,
};

/// Some clients show a model only this much of a description, so that much must stand alone.
const SURELY_SHOWN_BYTES: usize = 2048;
const GLOBALS: &str = include_str!("globals.d.ts");
const ANY_TOOL: &str = "declare const tools: Record<string, (input?: unknown) => Promise<any>>;";
const BRIEF: &str = "\nThese declarations are shortened. Print describeTool(name) for all that is known of a tool.\n";

const RESPONSES: &str = "An API's call with `{ response: true }` after its input gives `{ status, headers, body, next }`; \
                         `next` is the next page's input.";

const TROUBLE_BYTES: usize = 400;
const REMARK_BYTES: usize = 600;
const DEFAULT_TOKENS: u64 = 10_000;
/// No model has room for more, and it bounds the work of a request.
const MOST_TOKENS: u64 = 2_000_000;
/// When the declarations do not fit, the model will search, and a longer index would not spare it that.
const INDEX_TOKENS: usize = 1400;
/// Enough for the rules and the shortest index.
const LEAST_TOKENS: u64 = 600;

/// The parts of a description that depend on the script's rules.
struct Wording {
    script_rules: ScriptRules,
    rules: &'static str,
    search_globals: &'static str,
    search_example: &'static str,
}

const OWN: Wording = Wording {
    script_rules: ScriptRules::Own,
    rules: include_str!("rules-own.txt"),
    search_globals: include_str!("search.d.ts"),
    search_example: "for (const t of searchTools(\"create issue\", 3)) text(describeTool(t.name))",
};

const CODEX: Wording = Wording {
    script_rules: ScriptRules::Codex,
    rules: include_str!("rules-codex.txt"),
    search_globals: "declare const ALL_TOOLS: { name: string; description: string }[];\n",
    search_example: "text(ALL_TOOLS.filter((t) => /issue/.test(t.name)))",
};

#[derive(Debug, thiserror::Error)]
#[error("must be at least {LEAST_TOKENS}, for the rules of a cell")]
pub struct BudgetTooSmall;

pub struct Description {
    pub text: String,
    /// The TypeScript in that text.
    pub declarations: String,
    pub declares_tools: bool,
}

impl Description {
    /// Each of the `remarks` is a sentence that follows the rules.
    pub fn of(
        catalog: &Catalog,
        rules: ScriptRules,
        max_tokens: Option<u64>,
        remarks: &[String],
    ) -> Result<Self, BudgetTooSmall> {
        let tokens = max_tokens.unwrap_or(DEFAULT_TOKENS).min(MOST_TOKENS);
        if tokens < LEAST_TOKENS {
            return Err(BudgetTooSmall);
        }
        let wording = if rules.are_own() { &OWN } else { &CODEX };
        let bytes = tokens as usize * BYTES_PER_TOKEN;
        let spare = bytes - LEAST_TOKENS as usize * BYTES_PER_TOKEN;
        let troubles: String =
            catalog.absent_servers().into_iter().map(|(_, sentence)| format!("- {sentence}\n")).collect();
        let of_apis = (rules.are_own() && catalog.has_operations()).then_some(RESPONSES);
        let remarks: String =
            remarks.iter().map(String::as_str).chain(of_apis).map(|sentence| format!("- {sentence}\n")).collect();
        let remarks = abridge(remarks, (spare / 4).clamp(TROUBLE_BYTES / 2, REMARK_BYTES), "…");
        let rules = format!("{}{}{remarks}", wording.rules, abridge(troubles, TROUBLE_BYTES, "…"));
        let instructions = instructions(catalog, spare / 4);
        let mut description = Self::within(catalog, wording, &rules, bytes - instructions.len());
        description.text += &instructions;
        Ok(description)
    }

    fn within(catalog: &Catalog, wording: &Wording, rules: &str, bytes: usize) -> Self {
        let identifiers = catalog.identifiers();
        let names: Vec<_> = identifiers.lines().collect();
        let declared = [(Detail::Full, ""), (Detail::Brief, BRIEF)].into_iter().find_map(|(detail, remark)| {
            let tools = declare_tools(catalog.signatures(), wording.script_rules, detail, bytes)?;
            let short = Self::new(wording, rules, &tools, remark, true);
            if short.text.len() <= SURELY_SHOWN_BYTES {
                return Some(short);
            }
            let head = with_guide(
                wording,
                rules,
                &names,
                "If a declaration below is cut off",
                SURELY_SHOWN_BYTES.min(bytes / 2),
            );
            Some(Self::new(wording, &head, &tools, remark, true)).filter(|description| description.text.len() <= bytes)
        });
        declared.unwrap_or_else(|| {
            let room = bytes
                .min(INDEX_TOKENS * BYTES_PER_TOKEN)
                .saturating_sub(Self::new(wording, "", ANY_TOOL, "", false).text.len());
            Self::new(
                wording,
                &with_guide(wording, rules, &names, "They are too many to declare. Before you call one", room),
                ANY_TOOL,
                "",
                false,
            )
        })
    }

    fn new(wording: &Wording, head: &str, tools: &str, remark: &str, declares_tools: bool) -> Self {
        let declarations = format!("{GLOBALS}{}{tools}\n", wording.search_globals);
        Self { text: format!("{head}\n```ts\n{declarations}```\n{remark}"), declarations, declares_tools }
    }

    pub fn tokens(&self) -> usize {
        self.text.len().div_ceil(BYTES_PER_TOKEN)
    }
}

/// What the servers say about their use. The shorter texts leave their unused room to the longer ones.
fn instructions(catalog: &Catalog, mut room: usize) -> String {
    let mut notes: Vec<_> = catalog.notes.iter().filter(|note| !note.instructions.is_empty()).collect();
    notes.sort_by_key(|note| note.instructions.len());
    let mut text = String::new();
    for (left, note) in (1..=notes.len()).rev().zip(notes) {
        // Each line is quoted, so that a server cannot pass its words off as the rules or as another server's.
        let quoted: String = note.instructions.lines().map(|line| format!("> {line}\n")).collect();
        let heading = format!("\nThe server of tools.{}__* says:\n", crate::identifier(&note.name).collect::<String>());
        if let Some(share @ 40..) = (room / left).checked_sub(heading.len()) {
            let part = heading + &abridge(quoted, share, " […] ");
            room -= part.len();
            text += &part;
        }
    }
    text
}

/// The rules, how to find a tool, and as much of the tools' names as keeps the whole within `room`.
fn with_guide(wording: &Wording, rules: &str, names: &[&str], when_to_search: &str, room: usize) -> String {
    let head = format!(
        "{rules}\nThere are {} tools. {when_to_search}, run a script such as `{}`.\n",
        names.len(),
        wording.search_example
    );
    let room = room.saturating_sub(head.len() + 1);
    // A long list of names would hide the later namespaces from a client that cuts the description.
    let shown = overview(names, room.min(SURELY_SHOWN_BYTES.saturating_sub(head.len() + 1)));
    let rest = Some(overview(names, room.saturating_sub(shown.len() + 1))).filter(|rest| *rest != shown);
    match rest {
        Some(all) if all.starts_with("Their") => format!("{head}{shown}\n{all}\n"),
        _ => format!("{head}{}\n", overview(names, room)),
    }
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
