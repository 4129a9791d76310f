//! No turn runs for ever, and no conversation keeps others out.

use serde_json::json;
use tokio::net::TcpListener;

use crate::support::{
    Server, assert_has, cellhost,
    codex::Codex,
    fake::Fake,
    finish,
    turns::prompt,
    v1::{self, run_turn_response::Event},
};

#[tokio::test]
async fn retries_do_not_put_off_the_stall_limit() {
    let mut fake = Fake::start().await;
    let host = fake.host(&["--turn-stall-time=500ms"]).await;
    let (turn, ()) = tokio::join!(host.run_turn(prompt("k", "hi")), fake.accept("A"));
    let mut turn = turn.unwrap();
    let result = crate::support::soon(async {
        loop {
            fake.notify("error", "A", json!({ "willRetry": true, "error": { "message": "Reconnecting" } }));
            if let Event::Result(result) = turn.next().await {
                break result;
            }
        }
    });
    assert_has(result.await.error.unwrap().message, "did nothing but retry");
}

#[tokio::test]
async fn an_ending_ends_its_turn_whatever_else_it_holds() {
    let mut fake = Fake::start().await;
    let host = fake.host(&[]).await;
    let said = json!({ "type": "agentMessage", "id": 7, "text": "done" });
    let odd_turns = [
        (json!({ "status": "completed", "items": [5, said], "error": "none" }), "COMPLETED done"),
        (json!({ "status": "completed", "items": {} }), "COMPLETED"),
        (json!({ "status": "failed", "error": { "message": [1] } }), "FAILED UPSTREAM"),
        (json!({ "status": { "kind": "new" } }), "FAILED PROTOCOL unknown"),
    ];
    for (index, (mut info, ending)) in odd_turns.into_iter().enumerate() {
        let id = index.to_string();
        let (turn, ()) = tokio::join!(host.run_turn(prompt("k", "hi")), fake.accept(&id));
        info["id"] = id.into();
        let params = json!({ "threadId": "T", "turn": info, "tokenUsage": "many", "message": 1 });
        fake.send(json!({ "method": "turn/completed", "params": params }));
        assert_eq!(turn.unwrap().ending().await, ending);
    }
    let list = v1::ListTurnsRequest { conversation: "k".into(), ..Default::default() };
    let turns = host.agents().await.list_turns(list).await.unwrap().into_inner().turns;
    assert_eq!((turns.len(), &*turns[3].result.as_ref().unwrap().text), (4, "done"));
}

#[tokio::test]
async fn the_conversation_that_has_been_idle_longest_makes_room() {
    let mut fake = Fake::start().await;
    let host = fake.host(&["--max-conversations=1"]).await;
    for name in ["a", "b", "a"] {
        let id = uuid::Uuid::new_v4().to_string();
        let (turn, ()) = tokio::join!(async { host.run_turn(prompt(name, "hi")).await.unwrap() }, fake.accept(&id));
        assert_has(host.run_turn(prompt("other", "hi")).await.err().unwrap(), "loaded conversations limit of 1");
        fake.end(&id, "completed");
        assert_eq!(turn.ending().await, "COMPLETED");
    }
}

#[tokio::test]
async fn a_launchers_text_is_skipped_up_to_a_limit() {
    let mut fake = Fake::start().await;
    let mut command = cellhost();
    command.env("FAKE_CODEX_PREAMBLE", r"Now using node v20\n\xff{not JSON}\nstarting ");
    let host = Server::spawn(fake.as_codex_of(command.args(["serve", "--listen=grpc://127.0.0.1:0"]))).await;
    let (turn, ()) = tokio::join!(host.run_turn(prompt("k", "hi")), fake.accept("A"));
    fake.end("A", "completed");
    assert_eq!(turn.unwrap().ending().await, "COMPLETED");

    let (fake, mut doctor) = (Fake::start().await, cellhost());
    doctor.env("FAKE_CODEX_PREAMBLE", "line\n".repeat(20_000)).arg("doctor");
    assert_has(finish(fake.as_codex_of(&mut doctor), "").await.1, "over 64 KiB of text");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_turn_fails_when_the_provider_is_unreachable() {
    let codex = Codex::set_up().await;
    let closed = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    codex.edit_config(|config| config.replace(&codex.model.origin, &format!("http://{closed}")));
    let host = codex.host(&[]).await;
    assert_has(host.run_turn(prompt("k", "hi")).await.unwrap().ending().await, "FAILED UPSTREAM");
}
