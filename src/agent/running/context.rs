//! What a turn's model is told besides its prompt.

use serde_json::{Value, json};

use crate::{
    agent::{conversation::Conversation, ending::Ending, error::AgentError, record, script_host, thread::LoadedThread},
    ledger::turns::{StoredTurn, TurnTexts},
};

const NAMED_TOOLS: usize = 20;

/// A turn's `additionalContext`. Codex adds an entry to the history only when it changes.
pub fn for_model(conversation: &Conversation, thread: &LoadedThread, news: Option<String>) -> Value {
    let tools = &thread.tools;
    let has_tools = !tools.schemas.is_empty() || !tools.hosted.mark.is_empty();
    let (namespaces, modules) = (tools.hosted.mcp_namespaces(), &conversation.agent.host.modules);
    let rules = script_host::rules_for_model(tools.runs_scripts_here, has_tools, &namespaces, modules);
    let entries = [("script_rules", rules), ("host_notice", news)].into_iter();
    let entries =
        entries.filter_map(|(name, text)| Some((name.into(), json!({ "kind": "application", "value": text? }))));
    Value::Object(entries.collect())
}

/// What has become of the conversation since the turn before the one with this number, if it has moved or was cut off.
pub async fn news(conversation: &Conversation, number: i64) -> Result<Option<String>, AgentError> {
    let Some((turn, texts)) = conversation.store.turns(&conversation.key, number, 1).await?.pop() else {
        return Ok(None);
    };
    let has_moved = turn.host != conversation.store.host && !conversation.agent.link.is_attached;
    describe(&turn, &texts, has_moved)
}

fn describe(previous: &StoredTurn, texts: &TurnTexts, has_moved: bool) -> Result<Option<String>, AgentError> {
    let Ending { result, in_flight, calls } = record::decode(&texts.ending)?;
    // The number makes the text differ from that of an earlier move, so that Codex passes it on.
    let mut text = match (result.is_in_doubt(), has_moved) {
        (false, false) => return Ok(None),
        (false, true) => format!("After turn {}, this conversation moved to another host.", previous.number),
        (true, _) => {
            format!("Turn {} was cut off, and this conversation may have moved to another host.", previous.number)
        }
    };
    text +=
        " Running scripts and commands did not move with it, and files in the working folder may be missing or older.";
    if !calls.is_empty() {
        // Inputs are left out, because the model reads this text as the developer's.
        let counts = calls.iter().take(NAMED_TOOLS).map(|(tool, count)| {
            let unanswered = in_flight.iter().filter(|item| item.tool == *tool).count();
            format!("{tool} (made: {count}, without a result: {unanswered})")
        });
        text += &format!(
            " That turn had begun these tool calls, which may have taken effect: {}. Check before you repeat one.",
            Vec::from_iter(counts).join(", ")
        );
    }
    Ok(Some(text))
}
