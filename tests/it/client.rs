//! The Rust client against a real host.

use std::{sync::Arc, time::Duration};

use cellhost::client::{Code, Error, Execute, Limits, Observation, Run, State, Tool};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::support::{PARK, Server, assert_has, soon};

/// A tool that never answers, and hands each call's token to the test.
fn hanging() -> (Tool, mpsc::Receiver<CancellationToken>) {
    let (tokens, received) = mpsc::channel(8);
    let tool = Tool::new("hang", move |call| {
        tokens.try_send(call.cancellation).unwrap();
        std::future::pending()
    });
    (tool, received)
}

#[tokio::test]
async fn each_execution_has_its_own_tools() {
    let server = Server::start(&[]).await;
    let session = server.session().await;
    let source = "text(Object.keys(tools)); text(await tools.echo?.(1))";
    let own = Tool::new("echo", |_| async { Ok("own".into()) });
    let executes = [Execute::new(source), Execute::new(source).tools([own]), Execute::new(source).tools([])];
    for (execute, expected) in executes.into_iter().zip(["[\"echo\",\"fail\"]\n1", "[\"echo\"]\nown", "[]\nundefined"])
    {
        assert_eq!(session.execute(execute).await.unwrap().finish().await.unwrap().text(), expected);
    }
}

#[tokio::test]
async fn a_token_is_cancelled_with_its_call_its_cell_or_its_session() {
    let server = Server::start(&[]).await;
    let (tool, mut tokens) = hanging();
    let session = server.client().await.session().tool(tool).open().await.unwrap();
    session.execute(Execute::new("tools.hang(); exit()")).await.unwrap().finish().await.unwrap();
    assert!(tokens.recv().await.unwrap().is_cancelled());

    let mut start = async || {
        let cell = session.execute(Execute::new("await tools.hang()")).await.unwrap();
        (cell, tokens.recv().await.unwrap())
    };
    let ((dropped, dropped_token), (mut orphan, orphan_token)) = (start().await, start().await);
    drop(dropped);
    soon(dropped_token.cancelled()).await;
    assert!(!orphan_token.is_cancelled());
    drop(session);
    assert!(orphan_token.is_cancelled());
    assert!(matches!(orphan.wait().await, Err(Error::Ended(_))));
}

#[tokio::test]
async fn a_cancelled_wait_loses_no_output() {
    let server = Server::start(&[]).await;
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let hold = Tool::new("hold", move |_| {
        let acquired = held.clone().acquire_owned();
        async { Ok(acquired.await.is_ok().into()) }
    });
    let (tool, mut tokens) = hanging();
    let session = server.client().await.session().tool(hold).tool(tool).open().await.unwrap();
    let source = "yield_control(); await tools.hold(); text(1); yield_control(); text(2); await tools.hang()";
    let mut cell = session.execute(Execute::new(source)).await.unwrap();
    cell.wait().await.unwrap();
    assert!(tokio::time::timeout(Duration::ZERO, cell.wait()).await.is_err());
    session.export_store().await.unwrap();
    gate.add_permits(1);
    tokens.recv().await;
    let outcome = cell.terminate().await.unwrap();
    assert_eq!((&outcome.text()[..4], outcome.state), ("1\n2\n", State::Terminated));
    assert_has(&outcome.notes[0], "tools.hold(): succeeded\n- tools.hang(): no result");
}

#[tokio::test]
async fn notifications_are_handled_in_order_before_the_end() {
    let server = Server::start(&[]).await;
    let session = server.client().await.session().limits(Limits::default().pending_calls(2)).open().await.unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let execute = Execute::new("for (let i = 0; i < 200; i++) notify(i)").on_notification(move |text| {
        let log = log.clone();
        async move {
            tokio::task::yield_now().await;
            log.lock().push(text.parse::<u32>().unwrap());
        }
    });
    session.execute(execute).await.unwrap().finish().await.unwrap();
    assert_eq!(*seen.lock(), (0..200).collect::<Vec<_>>());
}

#[tokio::test]
async fn what_cannot_be_sent_fails_alone() {
    let server = Server::start(&["--max-message-size", "1MiB"]).await;
    let huge = Tool::new("huge", |_| async { Ok("x".repeat(2 << 20).into()) });
    let broken = Tool::new("broken", |_| async { panic!("this test's handler panics on purpose") });
    let session = server.client().await.session().tool(huge).tool(broken).open().await.unwrap();
    let Err(Error::Refused(refusal)) = session.execute(Execute::new(" ".repeat(2 << 20))).await else { panic!() };
    assert_eq!(refusal.code, Code::OUT_OF_RANGE);
    let source = "for (const tool of [tools.huge, tools.broken]) await tool().catch(e => text(e.message))";
    let text = session.execute(Execute::new(source)).await.unwrap().finish().await.unwrap().text();
    assert_has(&text, "message size limit");
    assert_has(&text, "panicked");
}

#[tokio::test]
async fn a_store_moves_between_sessions_and_a_lost_host_fails_what_waits() {
    let mut server = Server::start(&[]).await;
    let first = server.session().await;
    first.execute(Execute::new("store('k', {b: 1, a: 2})")).await.unwrap().finish().await.unwrap();
    let second = server.client().await.session().store(first.export_store().await.unwrap()).open().await.unwrap();
    let execute = Execute::new(format!("text(load('k')); {PARK}")).observation(Observation::default().until_output());
    let mut cell = second.execute(execute).await.unwrap();
    assert_eq!(cell.wait().await.unwrap().text(), r#"{"b":1,"a":2}"#);
    server.process.kill().await.unwrap();
    assert!(matches!(soon(cell.wait()).await, Err(Error::Ended(_))));
}

#[tokio::test]
async fn a_lost_connection_is_told_apart_from_a_refusal() {
    let mut server = Server::start(&["--max-source-size", "100B"]).await;
    let client = server.client().await;
    let refused = client.run(Run::new(" ".repeat(101))).await.unwrap_err();
    assert!(!refused.is_connection_lost() && !refused.is_outcome_unknown(), "{refused:?}");

    server.process.kill().await.unwrap();
    let lost = client.run(Run::new("")).await.unwrap_err();
    assert!(matches!(lost, Error::Refused(_)) && lost.is_connection_lost() && lost.is_outcome_unknown(), "{lost:?}");
}
