//! What was said and done in a conversation, read from its rollout.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use cellhost_frames::{HttpHead, MIB};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use uuid::Uuid;

use super::{
    error::{HistoryError, UNKNOWN_FORM},
    lines::{Line, Rollout, description, lines, texts},
};
use crate::plumbing::loose_json::Members;
use crate::{admission::Refusal, app_server::Usage, plumbing::heavy};

/// A page stays below the 4 MiB that gRPC clients accept by default, unless one item is larger than this.
const PAGE_BYTES: usize = 3 * MIB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    Prompt,
    Steer,
    Message,
    Reasoning,
    Script,
    ToolCall,
    Usage,
    #[default]
    Other,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TranscriptItem {
    pub turn: Option<Uuid>,
    pub kind: ItemKind,
    pub id: String,
    pub text: String,
    pub tool: String,
    pub input: String,
    pub output: String,
    pub error: String,
    pub began: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    pub usage: Option<Usage>,
    pub model: String,
    pub json: String,
}

/// The fields of any payload or item that a transcript shows. Inputs stay text, since they may be of any depth.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    r#type: String,
    id: Value,
    call_id: Value,
    name: Value,
    namespace: Value,
    tool: Value,
    input: Value,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    output: Value,
    content: Value,
    content_items: Value,
    summary_text: Value,
    success: Value,
    model: Value,
    turn_id: Value,
    turn_token_usage: Option<Usage>,
    started_at_ms: Option<u64>,
    completed_at_ms: Option<u64>,
}

#[derive(Default)]
struct Reading {
    items: Vec<TranscriptItem>,
    /// The place of the present turn's first item.
    turn_start: usize,
    /// The present turn's last item, as far as it is known.
    ending: TranscriptItem,
    has_prompt: bool,
    /// The place of each ended turn's last item, by Codex's id for the turn.
    endings: HashMap<String, usize>,
    /// The items that came after the end of their turn, by the place of that end.
    late: HashMap<usize, Vec<TranscriptItem>>,
    /// The places of the scripts, by the ids of their `exec` and `wait` calls.
    scripts_by_call: HashMap<String, usize>,
    scripts_by_cell: HashMap<String, usize>,
}

pub struct Transcript(Vec<TranscriptItem>);

impl Transcript {
    pub fn of(rollout: &Rollout) -> Result<Self, HistoryError> {
        description(&rollout.text).ok_or(UNKNOWN_FORM)?;
        let mut reading = Reading::default();
        heavy::run(rollout.text.len(), || lines(&rollout.text).for_each(|line| reading.read(&line)));
        let Reading { items, mut late, .. } = reading;
        let with_late = |(place, item)| late.remove(&place).into_iter().flatten().chain([item]);
        Ok(Self(items.into_iter().enumerate().flat_map(with_late).collect()))
    }

    /// Adds what Codex's history lacks of a turn that was cut off.
    pub fn complete(&mut self, prompt: TranscriptItem, mut in_flight: Vec<TranscriptItem>) {
        let (turn, items) = (prompt.turn, &mut self.0);
        // The history has no id for a turn that Codex began by itself.
        let known: HashSet<_> =
            items.iter().filter(|item| item.turn.is_none_or(|id| Some(id) == turn)).map(|item| &item.id).collect();
        in_flight.retain(|item| !known.contains(&item.id));
        let last = items.iter().rposition(|item| item.turn == turn && item.kind != ItemKind::Usage);
        let later = || items.iter().position(|item| item.began > prompt.began).unwrap_or(items.len());
        let place = last.map_or_else(later, |last| last + 1);
        let prompt = Some(prompt).filter(|prompt| last.is_none() && !prompt.text.is_empty());
        items.splice(place..place, prompt.into_iter().chain(in_flight).map(|item| TranscriptItem { turn, ..item }));
    }

    /// Also returns the token of the next page. Items are added at the end or just before it, so a token is an item's place.
    pub fn page(
        self,
        turn: Option<Uuid>,
        size: usize,
        token: &str,
    ) -> Result<(Vec<TranscriptItem>, String), HistoryError> {
        let first = if token.is_empty() { 0 } else { token.parse().map_err(|_| Refusal::bad_page_token())? };
        if turn.is_some() && self.0.iter().all(|item| item.turn != turn) {
            return Err(Refusal::Unknown("turn_id").into());
        }
        let (mut page, mut bytes) = (Vec::new(), 0);
        for (place, item) in self.0.into_iter().enumerate().skip(first) {
            if turn.is_some() && item.turn != turn {
                continue;
            }
            bytes +=
                [&item.text, &item.input, &item.output, &item.error, &item.json].map(String::len).iter().sum::<usize>();
            if page.len() >= size || bytes > PAGE_BYTES && !page.is_empty() {
                return Ok((page, place.to_string()));
            }
            page.push(item);
        }
        Ok((page, String::new()))
    }
}

impl Reading {
    fn read(&mut self, line: &Line<'_>) {
        let time = humantime::parse_rfc3339(line.envelope.timestamp).ok();
        let fields = || Fields::read(line.envelope.payload);
        match (line.envelope.r#type, line.head.r#type) {
            _ if line.starts_turn() => {
                (self.turn_start, self.has_prompt) = (self.items.len(), false);
                self.ending = TranscriptItem {
                    kind: ItemKind::Usage,
                    began: time,
                    usage: Some(Usage::default()),
                    ..Default::default()
                };
            }
            _ if line.ends_turn() => {
                let ending = std::mem::take(&mut self.ending);
                self.endings.insert(string(fields().turn_id), self.items.len());
                self.items.push(TranscriptItem { kind: ItemKind::Usage, ended: time, ..ending });
            }
            ("token_usage_record", _) => {
                let fields = fields();
                (self.ending.usage, self.ending.model) = (fields.turn_token_usage, string(fields.model));
            }
            ("event_msg", "item_completed") => self.read_item(line, &fields()),
            ("response_item", "custom_tool_call" | "function_call") => self.read_call(fields(), time),
            ("response_item", "custom_tool_call_output" | "function_call_output") => self.read_output(&fields(), time),
            _ => {}
        }
    }

    fn read_item(&mut self, line: &Line<'_>, event: &Fields<'_>) {
        let Some(json) = line.head.item else { return };
        let fields = Fields::read(json);
        let time = |ms: Option<u64>| UNIX_EPOCH.checked_add(Duration::from_millis(ms?));
        let (began, ended) = (time(event.started_at_ms), time(event.completed_at_ms));
        let mut item = TranscriptItem { id: string(fields.id), began, ended, ..Default::default() };
        match &*fields.r#type {
            "UserMessage" => {
                item.kind =
                    if std::mem::replace(&mut self.has_prompt, true) { ItemKind::Steer } else { ItemKind::Prompt };
                if item.kind == ItemKind::Prompt {
                    self.ending.turn = line.client_id();
                    self.items[self.turn_start..].iter_mut().for_each(|earlier| earlier.turn = self.ending.turn);
                }
                item.text = texts(&fields.content).concat();
                if fields.content.as_array().into_iter().flatten().any(|part| part["text"].is_null()) {
                    item.json = json.get().into();
                }
            }
            "AgentMessage" => (item.kind, item.text) = (ItemKind::Message, texts(&fields.content).concat()),
            "Reasoning" => (item.kind, item.text) = (ItemKind::Reasoning, texts(&fields.summary_text).join("\n\n")),
            "DynamicToolCall" => {
                item.kind = ItemKind::ToolCall;
                item.tool = tool_name(&string(fields.namespace), &string(fields.tool));
                item.input = fields.arguments.map(RawValue::get).unwrap_or_default().into();
                match texts(&fields.content_items).join("\n") {
                    answer if fields.success == true => item.output = without_http_head(answer),
                    answer if answer.is_empty() => item.error = "the call got no answer".into(),
                    answer => item.error = answer,
                }
            }
            _ => item.json = json.get().into(),
        }
        match event.turn_id.as_str().and_then(|turn| self.endings.get(turn)) {
            Some(&end) => self.late.entry(end).or_default().push(TranscriptItem { turn: self.items[end].turn, ..item }),
            None => self.items.push(TranscriptItem { turn: self.ending.turn, ..item }),
        }
    }

    fn read_call(&mut self, fields: Fields<'_>, began: Option<SystemTime>) {
        let id = string(fields.call_id);
        if fields.name == "exec" {
            self.scripts_by_call.insert(id.clone(), self.items.len());
            let (turn, text) = (self.ending.turn, string(fields.input));
            self.items.push(TranscriptItem { turn, kind: ItemKind::Script, id, text, began, ..Default::default() });
        } else if fields.name == "wait" {
            // A function's arguments are JSON inside a string.
            let text = fields.arguments.and_then(|json| serde_json::from_str::<String>(json.get()).ok());
            let arguments = text.and_then(|text| serde_json::from_str::<Value>(&text).ok()).unwrap_or_default();
            let script = arguments["cell_id"].as_str().and_then(|cell| self.scripts_by_cell.get(cell));
            self.scripts_by_call.extend(script.map(|&script| (id, script)));
        }
    }

    /// Codex puts a line about the script's state before its output, and its error after the output.
    fn read_output(&mut self, fields: &Fields<'_>, time: Option<SystemTime>) {
        let Some(&place) = fields.call_id.as_str().and_then(|call| self.scripts_by_call.get(call)) else { return };
        let (script, mut parts) = (&mut self.items[place], texts(&fields.output));
        let state = parts.first().and_then(|first| first.strip_prefix("Script ")?.split_once("\nOutput:\n"));
        if let Some((state, output)) = state {
            parts[0] = output;
            match state.lines().next().and_then(|line| line.strip_prefix("running with cell ID ")) {
                Some(cell) => _ = self.scripts_by_cell.insert(cell.into(), place),
                None => script.ended = time,
            }
            if state.starts_with("failed") {
                let error = parts.last().and_then(|last| last.rsplit_once("Script error:\n"));
                script.error = error.map_or("the script failed", |(_, error)| error).into();
                parts.last_mut().zip(error).into_iter().for_each(|(last, (before, _))| *last = before);
            }
        } else if fields.name.is_null() && script.ended.is_none() {
            // Only a notification has a name. Anything else without a state says why the script did not run to its end.
            (script.error, script.ended) = (parts.join("\n"), time);
            return;
        }
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            script.output.extend([if script.output.is_empty() { "" } else { "\n" }, part]);
        }
    }
}

impl<'a> Fields<'a> {
    fn read(json: &'a RawValue) -> Self {
        serde_json::from_str(json.get()).unwrap_or_default()
    }
}

/// A tool as a transcript names it.
pub fn tool_name(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}__{name}") }
}

fn string(value: Value) -> String {
    if let Value::String(text) = value { text } else { String::new() }
}

/// A script gets the head of an API's answer too, but a transcript has only the body.
fn without_http_head(output: String) -> String {
    let parts = Members::parse(&output).filter(|parts| parts.raw(HttpHead::KEY).is_some());
    let body = parts.map(|parts| parts.raw("body").unwrap_or("null").to_owned());
    body.unwrap_or(output)
}
