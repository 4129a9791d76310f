//! On real Codex: conversations that change and fork, also when the host dies midway.

use std::{fs, path::Path};

use cellhost::client::{Client, Code, Prompt, Sandbox, Tool, TurnStatus};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, UnixStream};

use crate::support::{
    Files, Server, assert_has, assert_refused,
    codex::Codex,
    eventually, soon,
    turns::{result_of, script},
};

fn tool(name: &'static str) -> Tool {
    Tool::new(name, move |_| async move { Ok(json!(format!("{name} answers"))) }).description(format!("ABOUT-{name}"))
}

fn calling(name: &str) -> Prompt {
    script(json!([{ "exec": format!("text(await tools.{name}({{}}))") }]))
}

/// Oldest first.
async fn prompts(client: &Client, key: &str) -> Vec<String> {
    client.list_turns(key, 100, None).await.unwrap().turns.into_iter().rev().map(|turn| turn.prompt).collect()
}

async fn keys(client: &Client) -> Vec<String> {
    let listed = client.list_conversations(100, None).await.unwrap().conversations;
    listed.into_iter().map(|conversation| conversation.key).collect()
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_changed_conversation_keeps_its_history_and_forgets_its_settings() {
    // Codex writes the tools of a model from its catalog into the history, and sends those of any other beside it.
    for (model, is_compacted) in [("mock", false), ("", false), ("", true)] {
        let codex = Codex::set_up().await;
        let host = codex.host(&[]).await;
        let client = host.client().await;
        let model = if model.is_empty() { client.list_models().await.unwrap().remove(0).id } else { model.into() };
        let first = || {
            let prompt = Prompt::new("one").conversation("k").request_id("r").model(&model).tool(tool("old"));
            prompt.instructions("OLD-RULES").base_instructions("OLD-BASE").update_if_changed()
        };
        result_of(&client, first()).await;
        assert!(!codex.model.latest_with("OLD-BASE").unwrap().contains("coding agent"));
        if is_compacted {
            client.compact_conversation("k").await.unwrap();
        }

        let changed = || {
            let prompt = calling("new").conversation("k").tool(tool("new")).tool(tool("in").namespace("ns"));
            prompt.instructions("NEW-RULES").base_instructions("NEW-BASE")
        };
        assert_refused(client.run_turn(changed()).await.unwrap_err(), Code::FAILED_PRECONDITION);
        assert_has(result_of(&client, changed().update_if_changed()).await.text, "new answers");
        let request = codex.model.latest_with("new answers").unwrap();
        ["ABOUT-new", "ABOUT-in", "NEW-RULES", "NEW-BASE", r#""one""#]
            .iter()
            .for_each(|part| assert_has(&request, part));
        assert!(!request.contains("OLD-") && !request.contains("ABOUT-old"), "{request}");
        assert_eq!(codex.histories().len(), 1, "the old thread is gone");
        host.stop().await;

        let host = codex.host(&[]).await;
        let (client, asked) = (host.client().await, codex.model.requests(0).await.len());
        let repeat = client.run_turn(first()).await.unwrap();
        assert!(repeat.is_repeated());
        assert_eq!((&*repeat.finish().await.unwrap().text, codex.model.requests(0).await.len()), ("one", asked));
        assert_eq!(
            client.get_conversation("k").await.unwrap().base_instructions,
            "NEW-BASE",
            "a repeat changes nothing"
        );

        result_of(&client, Prompt::new("kept").conversation("k").instructions("THIRD").update_if_changed()).await;
        let request = codex.model.latest_with("kept").unwrap();
        ["ABOUT-new", "ABOUT-in", "THIRD", "NEW-BASE"].iter().for_each(|part| assert_has(&request, part));
        result_of(&client, Prompt::new("bare").conversation("k").replace_all().update_if_changed()).await;
        let request = codex.model.latest_with("bare").unwrap();
        assert!(["ABOUT-", "THIRD", "NEW-BASE"].iter().all(|part| !request.contains(part)), "{request}");
        let prompts = prompts(&client, "k").await;
        assert_eq!(
            (&*prompts[0], prompts.len(), keys(&client).await),
            ("one", 4 + usize::from(is_compacted), vec!["k".into()])
        );
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversation_that_moves_can_write_only_to_its_new_folder() {
    let (codex, files) = (Codex::set_up().await, Files::new());
    let [first, second] = ["first", "second"].map(|name| files.path(name));
    [&first, &second].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let host =
        codex.host(&["--allow-folder", &files.path(""), "--allow-sandbox=workspace-write", "--allow-tool=shell"]).await;
    let client = host.client().await;
    result_of(&client, Prompt::new("no folder yet").conversation("k")).await;
    let steps = [(&first, Sandbox::WorkspaceWrite), (&second, Sandbox::WorkspaceWrite), (&second, Sandbox::ReadOnly)];
    for (serial, (folder, sandbox)) in steps.into_iter().enumerate() {
        let command = json!({ "cmd": format!("touch {first}/{serial} {second}/{serial}"), "login": false });
        let prompt = script(json!([{ "call": "exec_command", "with": command }])).conversation("k").shell(true);
        result_of(&client, prompt.cwd(folder).sandbox(sandbox).update_if_changed()).await;
    }
    let names = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
    assert_eq!([names(&first), names(&second)], [["0"], ["1"]]);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_fork_and_its_source_are_deleted_without_harm_to_each_other() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    for text in ["one", "two", "PRIVATE"] {
        result_of(&client, Prompt::new(text).conversation("source").tool(tool("t")).instructions("RULES")).await;
    }
    let second = client.list_turns("source", 0, None).await.unwrap().turns[1].id.clone().unwrap();
    let running = client.run_turn(script(json!([{ "hang": 1 }])).conversation("source")).await.unwrap();
    assert_refused(client.fork_conversation("source", "whole", None).await.unwrap_err(), Code::ABORTED);
    client.fork_conversation("source", "part", Some(&second)).await.unwrap();
    running.control().interrupt().await.unwrap();
    soon(running.finish()).await.unwrap();
    client.fork_conversation("source", "whole", None).await.unwrap();
    let nobody = uuid::Uuid::nil().to_string();
    let refusals = [
        ("source", "part", None, Code::ALREADY_EXISTS),
        ("source", "source", None, Code::ALREADY_EXISTS),
        ("none", "new", None, Code::NOT_FOUND),
        ("source", "new", Some(&*nobody), Code::NOT_FOUND),
    ];
    for (source, target, turn, code) in refusals {
        assert_refused(client.fork_conversation(source, target, turn).await.unwrap_err(), code);
    }
    assert_eq!(keys(&client).await, ["source", "part", "whole"]);

    assert_eq!(prompts(&client, "whole").await, prompts(&client, "source").await);
    client.delete_conversation("whole").await.unwrap();
    assert!(result_of(&client, Prompt::new("more").conversation("source")).await.text.starts_with("one+two+PRIVATE"));
    client.delete_conversation("source").await.unwrap();
    assert!(!codex.histories().concat().contains("PRIVATE"));
    let result = result_of(&client, Prompt::new("three").conversation("part")).await;
    assert_eq!((&*result.text, result.usage.unwrap().input), ("one+two+three", 20));
    assert_has(result_of(&client, calling("t").conversation("part").tool(tool("t"))).await.text, "t answers");
    assert_has(codex.model.latest_with("t answers").unwrap(), "RULES");
}

/// A host that is attached to Codex through a relay. Codex carries out the host's first `steps` requests that write
/// something, but the reply to the last of them never arrives, and nor does anything else.
async fn doomed_host(socket: &Path, steps: usize) -> Server {
    const WRITES: [&str; 4] = ["fs/writeFile", "thread/resume", "thread/delete", "turn/start"];
    let (relay, far) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), UnixStream::connect(socket).await.unwrap());
    let url = format!("ws://{}", relay.local_addr().unwrap());
    tokio::spawn(async move {
        let mut near = tokio_tungstenite::accept_async(relay.accept().await.unwrap().0).await.unwrap();
        let mut far = tokio_tungstenite::client_async("ws://localhost/", far).await.unwrap().0;
        let (mut written, mut last) = (0, None);
        loop {
            let read = |message: &tokio_tungstenite::tungstenite::Message| {
                serde_json::from_slice::<Value>(&message.clone().into_data()).unwrap_or_default()
            };
            tokio::select! {
                Some(Ok(message)) = near.next() => {
                    let request = read(&message);
                    if WRITES.iter().any(|write| request["method"].as_str().is_some_and(|method| method.ends_with(write))) {
                        written += 1;
                        last = last.or((written == steps).then(|| request["id"].clone()));
                    }
                    far.send(message).await.unwrap();
                }
                Some(Ok(message)) = far.next() => {
                    if last.as_ref() == read(&message).get("id") && last.is_some() || near.send(message).await.is_err() {
                        return;
                    }
                }
                else => return,
            }
        }
    });
    Server::start(&["--app-server", &url, "--ledger-lease=2s", "--rejoin-time=1ms"]).await
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_crash_at_any_step_of_a_change_or_a_fork_loses_nothing_and_leaves_nothing() {
    let codex = Codex::set_up().await;
    let (_app_server, socket) = codex.listen();
    let host = Server::start(&["--app-server", &format!("unix://{}", socket.display()), "--ledger-lease=4s"]).await;
    host.until_agent_is(true).await;
    let client = host.client().await;
    for is_fork in [false, true] {
        for steps in 1.. {
            let first = || Prompt::new("one").conversation("k").request_id("r").instructions("OLD");
            result_of(&client, first()).await;
            client.close_conversation("k").await.unwrap();

            let doomed = doomed_host(&socket, steps).await;
            let (doomed_client, change) = (doomed.client().await, || {
                Prompt::new("two").conversation("k").instructions("NEW").update_if_changed()
            });
            let has_survived = if is_fork {
                soon(doomed_client.fork_conversation("k", "fork", None)).await.is_ok()
            } else {
                soon(async { doomed_client.run_turn(change()).await?.finish().await }).await.is_ok()
            };
            doomed.kill().await;
            eventually(async || client.get_conversation("k").await.unwrap().running_turn_id.is_none()).await;

            assert_eq!(prompts(&client, "k").await[0], "one", "after step {steps}");
            let listed = keys(&client).await;
            assert!(client.run_turn(first()).await.unwrap().is_repeated());
            for key in &listed {
                let result = result_of(&client, change().conversation(key)).await;
                assert!(result.status == TurnStatus::Completed && result.text.starts_with("one+two"), "{result:?}");
                client.delete_conversation(key).await.unwrap();
            }
            assert!(codex.histories().is_empty());
            if has_survived {
                assert!(steps > 1 && listed.len() == 1 + usize::from(is_fork), "{steps} {listed:?}");
                break;
            }
        }
    }
}
