//! On real Codex: finding, reading, queueing and expiring conversations.

use std::time::{Duration, SystemTime};

use cellhost::client::{Code, Prompt, Tool, Transcript, TurnErrorKind, TurnEvent, TurnStatus};
use serde_json::json;

use crate::support::{
    assert_has, assert_refused,
    codex::Codex,
    eventually, soon,
    turns::{result_of, script},
};

#[tokio::test]
#[ignore = "needs Codex"]
async fn events_and_the_transcript_show_scripts_reasoning_calls_and_usage() {
    let (codex, began) = (Codex::set_up().await, SystemTime::now() - Duration::from_secs(1));
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let echo = || Tool::new("echo", |call| async { Ok(call.input.unwrap()) }).namespace("ns");
    result_of(&client, Prompt::new("first").conversation("k").tool(echo())).await;
    // A thread that Codex has loaded again reports less than a new one.
    host.stop().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;

    let failing = "text('before'); await tools.ns__echo({n: 1}); throw new Error('boom')";
    let slow = "text('early'); yield_control(); await new Promise(go => setTimeout(go, 200)); text('late')";
    let wait = json!({ "call": "wait", "with": { "cell_id": "2" } });
    let steps = json!([{ "think": "hmm", "exec": failing }, { "exec": slow }, wait, { "hang": true }]);
    let mut turn =
        client.run_turn(script(steps.clone()).conversation("k").tool(echo()).reasoning_summaries()).await.unwrap();
    let (control, mut seen) = (turn.control(), Vec::new());
    let watch = async {
        loop {
            seen.push(match soon(turn.next()).await.unwrap() {
                TurnEvent::ReasoningDelta { text, .. } => text,
                TurnEvent::Script { source, .. } => source,
                TurnEvent::ScriptOutput { text, finished, error, .. } => {
                    format!("{text} {finished} {:.11}", error.unwrap_or_default())
                }
                TurnEvent::Ended(_) => return,
                _ => continue,
            });
        }
    };
    let steer = async {
        codex.model.requests(5).await;
        assert!(control.steer(json!([{ "say": "bye" }]).to_string()).await.unwrap());
    };
    tokio::join!(watch, steer);
    // Reasoning comes over another connection than scripts do, so only its presence is certain.
    seen.remove(seen.iter().position(|text| text == "hmm").unwrap());
    assert_eq!(seen, [failing, "before true Error: boom", slow, "early false ", "late true "]);

    let (mut items, mut request) = (Vec::new(), Some(Transcript::of("k").page_size(4)));
    while let Some(asked) = request.take() {
        let page = client.list_items(asked.clone()).await.unwrap();
        request = page.next_page_token.map(|token| asked.page(token));
        items.extend(page.items);
    }
    let kinds: Vec<_> = items.iter().map(|item| format!("{:?}", item.kind)).collect();
    assert_eq!(kinds.join(" "), "Prompt Message Usage Prompt Reasoning Script ToolCall Script Steer Message Usage");
    assert!(items.iter().all(|item| item.started >= Some(began) && item.ended >= item.started), "{items:?}");
    let [_, _, _, prompt, reasoning, failed, call, waited, _, message, usage] = &items[..] else { unreachable!() };
    assert_eq!(
        [&prompt.text, &reasoning.text, &failed.text, &failed.output],
        [&steps.to_string(), "hmm", failing, "before"]
    );
    assert_has(failed.error.as_ref().unwrap(), "Error: boom");
    assert_eq!([&call.tool, &call.input_json, &call.output], ["ns__echo", r#"{"n":1}"#, r#"{"n":1}"#]);
    assert_eq!((&*waited.output, &waited.error, &*message.text), ("early\nlate", &None, "bye"));
    assert_eq!((usage.usage.unwrap().input, &*usage.model), (80, "mock"));

    let of_turn = client.list_items(Transcript::of("k").turn(control.id())).await.unwrap().items;
    assert!(of_turn.len() == 8 && of_turn.iter().all(|item| item.turn_id.as_deref() == Some(control.id())));
    let unknown = Transcript::of("k").turn(uuid::Uuid::nil().to_string());
    assert_refused(client.list_items(unknown).await.unwrap_err(), Code::NOT_FOUND);
    assert_refused(client.list_items(Transcript::of("k").page("x")).await.unwrap_err(), Code::INVALID_ARGUMENT);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn queued_turns_run_in_order_and_can_be_interrupted() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let queued = |text: &str| Prompt::new(text).conversation("k").request_id(text).queue_if_busy();
    let running = client.run_turn(script(json!([{ "hang": 1 }])).conversation("k").queue_if_busy()).await.unwrap();
    codex.model.requests(1).await;
    let mut turns = vec![client.run_turn(queued("a")).await.unwrap()];
    turns.push(client.run_turn(queued("b").instructions("CHANGED").update_if_changed()).await.unwrap());
    turns.push(client.run_turn(queued("stale").replace_all()).await.unwrap());
    turns.push(client.run_turn(queued("c")).await.unwrap());
    let mut doomed = Vec::new();
    for serial in 0..28 {
        doomed.push(client.run_turn(queued(&serial.to_string())).await.unwrap());
    }
    assert_has(client.run_turn(queued("too many")).await.unwrap_err(), "queued turns limit of 32");
    let repeat = client.run_turn(queued("c")).await.unwrap();
    assert!(
        !running.was_queued()
            && repeat.is_repeated()
            && turns.iter().all(|turn| turn.was_queued() && !turn.is_repeated())
    );

    let interrupted = doomed.remove(0);
    interrupted.control().interrupt().await.unwrap();
    assert_eq!(soon(interrupted.finish()).await.unwrap().status, TurnStatus::Canceled);
    drop(doomed);
    let ids: Vec<_> = turns.iter().map(|turn| turn.control().id().to_owned()).collect();
    eventually(async || client.get_conversation("k").await.unwrap().queued_turn_ids == ids).await;
    running.control().interrupt().await.unwrap();
    let stale = soon(turns.remove(2).finish()).await.unwrap().status;
    assert!(matches!(&stale, TurnStatus::Failed(error) if error.kind == TurnErrorKind::Rejected), "{stale:?}");
    for (turn, ending) in turns.into_iter().chain([repeat]).zip(["]+a", "]+a+b", "]+a+b+c", "]+a+b+c"]) {
        let text = soon(turn.finish()).await.unwrap().text;
        assert!(text.ends_with(ending), "{text}");
    }
    assert_eq!(codex.model.requests(0).await.len(), 4);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn history_remembers_that_an_output_was_invalid() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    for text in ["x", "1", "y"] {
        let prompt = Prompt::new(json!([{ "say": text }]).to_string()).conversation("k");
        result_of(&host.client().await, prompt.output_schema(&json!({ "type": "integer" }))).await;
    }
    host.stop().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    result_of(&client, Prompt::new("last").conversation("k").instructions("new").update_if_changed()).await;
    client.fork_conversation("k", "fork", None).await.unwrap();
    for key in ["k", "fork"] {
        let turns = client.list_turns(key, 0, None).await.unwrap().turns;
        assert!(turns.iter().all(|turn| turn.started.is_some() && turn.ended >= turn.started));
        let kinds = turns.into_iter().map(|turn| match turn.result.unwrap().status {
            TurnStatus::Failed(error) => Some(error.kind),
            _ => None,
        });
        let invalid = Some(TurnErrorKind::InvalidOutput);
        assert_eq!(kinds.collect::<Vec<_>>(), [None, invalid, None, invalid]);
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn old_conversations_are_deleted_unless_they_are_busy() {
    let codex = Codex::set_up().await;
    let host = codex.host(&["--conversation-retention=2s"]).await;
    let client = host.client().await;
    let busy = client.run_turn(script(json!([{ "hang": 1 }])).conversation("busy")).await.unwrap();
    codex.model.requests(1).await;
    for key in ["loaded", "closed"] {
        result_of(&client, Prompt::new("PRIVATE").conversation(key)).await;
    }
    _ = client.close_conversation("closed").await;
    eventually(async || !codex.histories().concat().contains("PRIVATE")).await;
    let listed = client.list_conversations(0, None).await.unwrap().conversations;
    assert_eq!(listed.iter().map(|conversation| &*conversation.key).collect::<Vec<_>>(), ["busy"]);
    assert_eq!(result_of(&client, Prompt::new("anew").conversation("loaded")).await.text, "anew");
    drop(busy);
}
