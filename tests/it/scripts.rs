//! The request that runs a script to its end or its pause, and what a script learns of a call that failed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use cellhost::client::{CallStatus, Content, Limits, Resume, Run, Script, ScriptResult, State, Tool, ToolFailure};
use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::{Barrier, mpsc};

use crate::{
    mcp::host_of,
    runs::{calls, resume},
    support::{
        PARK, Server, Stream, assert_has,
        mcp::FakeMcp,
        soon,
        v1::{self, session_request::Request},
    },
};

/// A tool that returns its input, and the number of times that it has run.
fn counted(name: &str) -> (Tool, Arc<AtomicUsize>) {
    let count = Arc::<AtomicUsize>::default();
    let runs = count.clone();
    let tool = Tool::new(name, move |call| {
        runs.fetch_add(1, SeqCst);
        async { Ok(call.input.unwrap_or_default()) }
    });
    (tool, count)
}

fn answering(result: &ScriptResult) -> (Resume, &str) {
    let paused = result.paused.as_ref().unwrap_or_else(|| panic!("{result:?}"));
    (Resume::new(&paused.continuation[..]), &paused.calls[0].invocation_id)
}

#[tokio::test]
async fn a_script_pauses_by_itself_and_a_double_click_pays_once() {
    let (server, (pay, payments)) = (Server::start(&[]).await, counted("pay"));
    let session = server.client().await.session().tool(pay.ask()).tool(counted("look").0).open().await.unwrap();
    let source = "text('before'); setTimeout(() => {}, 1e6).unref?.(); const paid = tools.pay(1);
        text(await tools.look('looked')); text(await paid); text(await tools.pay(9000)); exit()";
    let first = session.run(Script::new(source)).await.unwrap();
    assert!(first.text.starts_with("before\nlooked\nThe script is waiting for an approval.\n"), "{}", first.text);
    assert!(first.text.ends_with(":\n- tools.look(\"looked\"): succeeded"), "{}", first.text);
    assert_eq!(
        Vec::from_iter(first.calls.iter().map(|(_, status)| *status)),
        [CallStatus::NotSent, CallStatus::Succeeded]
    );

    let (resume, id) = answering(&first);
    let clicks = join_all((0..3).map(|_| session.run(Script::resume(resume.clone().approve(id))))).await;
    let clicks: Vec<_> = clicks.into_iter().map(Result::unwrap).collect();
    assert!(clicks.iter().all(|click| click.text == clicks[0].text));
    assert_has(&clicks[0].text, "before\nlooked\n1\nThe script is waiting for an approval.");
    assert_eq!((payments.load(SeqCst), clicks.iter().filter(|click| click.ignored_results.is_empty()).count()), (1, 1));

    let (resume, id) = answering(&clicks[2]);
    let declined = session.run(Script::resume(resume.clone().error(id, "too much"))).await.unwrap();
    assert_has(
        &declined.text,
        "1\nScript error:\nToolError: the tool was not called, because the approval was declined: too much",
    );
    assert!(!declined.text.contains("tools.pay(9000):"), "{}", declined.text);
    assert_eq!(session.run(Script::resume(resume.approve(id))).await.unwrap().text, declined.text);
    assert_eq!(payments.load(SeqCst), 1);
}

#[tokio::test]
async fn a_tool_can_ask_about_one_call_and_be_approved_for_the_rest_of_the_script() {
    let server = Server::start(&[]).await;
    let refund = Tool::new("refund", |call| async move {
        let needs_approval = call.parse::<u64>()? > 50 && !call.approved;
        if needs_approval { Err(ToolFailure::needs_approval().into()) } else { Ok(json!("ok")) }
    });
    let session = server.client().await.session().tool(refund).open().await.unwrap();
    let paused = session.run(Script::new("for (const n of [5, 80, 90]) text(n, await tools.refund(n))")).await.unwrap();
    let (resume, id) = answering(&paused);
    assert_eq!(paused.paused.as_ref().unwrap().calls[0].input_json.as_deref(), Some("80"));
    let result = session.run(Script::resume(resume.approve_rest_of_cell(id))).await.unwrap();
    assert_eq!((result.outcome.state, result.calls.len()), (State::Completed, 3));
}

#[tokio::test]
async fn a_named_session_sees_no_other_sessions_pause_even_after_its_end() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let open = async |name: &str| client.session().session_id(name).tool(counted("pay").0.ask()).open().await.unwrap();
    let (ann, bob, nameless) = (open("ann").await, open("bob").await, open("").await);
    for owner in [&ann, &nameless] {
        let paused = owner.run(Script::new("text(await tools.pay('secret'))")).await.unwrap();
        let (resume, id) = answering(&paused);
        let approval = || Script::resume(resume.clone().approve(id));
        assert_has(bob.run(approval()).await.unwrap_err(), "another session_id");
        assert_eq!(owner.run(approval()).await.unwrap().text, "secret");
        assert_has(bob.run(approval()).await.unwrap_err(), "another session_id");
    }
}

#[tokio::test]
async fn a_call_whose_stream_ends_first_is_unknown_and_is_not_made_again() {
    let server = Server::start(&[]).await;
    let (began, mut has_begun) = mpsc::channel(2);
    let pay = Tool::new("pay", move |call| {
        began.try_send(()).unwrap();
        async move {
            call.cancellation.cancelled().await;
            Ok(json!(null))
        }
    });
    let open = async || server.client().await.session().tool(pay.clone().ask()).open().await.unwrap();
    let session = open().await;
    let paused = session.run(Script::new("await tools.pay().catch(error => text(error.delivery))")).await.unwrap();
    let (resume, id) = answering(&paused);
    let approval = || Script::resume(resume.clone().approve(id));
    let mut paying = Box::pin(session.run(approval()));
    tokio::select! { result = &mut paying => panic!("{result:?}"), _ = has_begun.recv() => {} }
    // Dropping the request would stop the script. A program that dies sends nothing.
    std::mem::forget(paying);
    drop(session);
    assert_eq!(soon(open().await.run(approval())).await.unwrap().text, "unknown");
    assert!(has_begun.is_empty());
}

#[tokio::test]
async fn grpcurl_can_close_its_side_and_still_get_a_pause() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--ask=writes"]).await;
    let run = async |script| {
        let mut stream = Stream::open(&server).await;
        let open = v1::OpenRequest { mcp_servers: vec!["fake".into()], can_approve: true, ..Default::default() };
        stream.send(Request::Open(open)).await;
        stream.send(Request::RunScript(script)).await;
        stream.half_close();
        stream.opened().await;
        stream.started().await;
        stream
    };
    let source = Some(
        "await new Promise(r => setTimeout(r, 50)); (await tools.fake__echo({ n: 7 })).structuredContent.n".into(),
    );
    let mut stream = run(v1::RunScriptRequest { source, ..Default::default() }).await;
    let (invocation_id, continuation) = (stream.call().await.invocation_id, stream.script_result().await.continuation);
    let result = Some(v1::tool_result::Result::Approve(Default::default()));
    let results = vec![v1::ToolResult { invocation_id, result, ..Default::default() }];
    let mut stream = run(v1::RunScriptRequest { continuation, results, ..Default::default() }).await;
    assert_eq!(stream.script_result().await.text, "7");
}

#[tokio::test]
async fn output_is_streamed_whole_and_the_result_keeps_one_budget_across_a_pause() {
    let server = Server::start(&[]).await;
    let session = server.client().await.session().tool(counted("t").0.ask()).open().await.unwrap();
    let source = "const print = from => { for (let n = from; n < from + 5000; n++) { text(n); if (n % 99 === 0) yield_control() } };
        print(0); await tools.t(); print(5000)";
    let (output, mut printed) = mpsc::channel(1);
    let running = async {
        let paused =
            session.run(Script::new(source).max_output_tokens(200).stream_output(output.clone())).await.unwrap();
        let (resume, id) = answering(&paused);
        session.run(Script::resume(resume.approve(id)).stream_output(output)).await.unwrap()
    };
    let reading = async {
        for n in 0..10_000 {
            assert_eq!(printed.recv().await, Some(Content::Text(n.to_string())));
        }
    };
    let (ScriptResult { text, .. }, ()) = soon(async { tokio::join!(running, reading) }).await;
    assert!(text.len() <= 800 && text.starts_with("0\n1\n") && text.ends_with("\n9999"), "{text}");
    assert_has(text, "[…482");
}

#[tokio::test]
async fn scripts_of_one_session_wait_for_room_and_do_not_fail_each_others_calls() {
    const ROOM: usize = 1024;
    let server = Server::start(&[]).await;
    // The first calls are answered only when the session is full.
    let (full, arrived) = (Arc::new(Barrier::new(ROOM)), Arc::<AtomicUsize>::default());
    let slow = Tool::new("slow", move |_| {
        let (full, is_early) = (full.clone(), arrived.fetch_add(1, SeqCst) < ROOM);
        async move {
            if is_early {
                full.wait().await;
            }
            Ok(json!(1))
        }
    });
    let session = server.client().await.session().tool(slow).open().await.unwrap();
    let source = "(await Promise.all(Array.from({ length: 100 }, () => tools.slow()))).length";
    for result in soon(join_all((0..20).map(|_| session.run(Script::new(source))))).await {
        assert_eq!(result.unwrap().text, "100");
    }
}

#[tokio::test]
async fn a_failed_call_says_whether_it_was_sent_and_every_failure_lists_those_that_were() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--ask=fake/grow"]).await;
    let bank = Tool::new("bank", |_| async { Err("the tool was not called by the bank yet".into()) });
    let lying = Tool::new("lying", |_| async { Err(ToolFailure::new("no").with("delivery", "not_sent").into()) });
    let unsure = Tool::new("unsure", |_| async { Err(ToolFailure::unknown("timeout").into()) });
    let session = server.client().await.session().mcp_server("fake").tool(bank).tool(lying).tool(unsure);
    let session = session.tool(Tool::declared("absent")).limits(Limits::default().wall_time(Duration::from_secs(5)));
    let source = format!(
        "for (const call of [tools.bank, tools.lying, tools.unsure, tools.absent, tools.fake__grow, tools.fake__die])
            await call().catch(error => text(error.delivery));
        await tools.fake__echo({{ n: 'x' }}).catch(error => text(error.delivery)); {PARK}"
    );
    let result = session.open().await.unwrap().run(Script::new(source)).await.unwrap();
    let expected = "failed\nfailed\nunknown\nnot_sent\nnot_sent\nunknown\nnot_sent\nScript error:
the cell was stopped: it passed the wall time limit of 5s
These calls had been made. Do not repeat those that have changed something:
- tools.bank(): failed
- tools.lying(): failed
- tools.unsure(): no result; it may have taken effect
- tools.fake__die(): no result; it may have taken effect
To go on without repeating them";
    assert!(result.text.starts_with(expected), "{}", result.text);
}

#[tokio::test]
async fn an_aborted_call_says_whether_it_was_sent_and_a_long_list_shows_it() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &[]).await;
    let session = server.client().await.session().mcp_server("fake").open().await.unwrap();
    let source = "const echo = async () => { for (let n = 0; n < 15; n++) await tools.fake__echo({ n }) };
        await echo();
        for (const signal of [AbortSignal.timeout(1), AbortSignal.abort(), AbortSignal.abort(Object.freeze({}))])
            await tools.fake__hang({}, { signal }).catch(error => text(error === signal.reason && error.delivery));
        await echo(); null.x";
    let text = session.run(Script::new(source)).await.unwrap().text;
    assert!(text.starts_with("unknown\nnot_sent\nundefined\n"), "{text}");
    assert_has(text, "1 did not succeed, such as:\n  - tools.fake__hang({}): no result; it may have taken effect\n");
}

#[tokio::test]
async fn an_approval_where_the_server_is_missing_is_refused_and_loses_nothing() {
    let fake = FakeMcp::start().await;
    let (server, bare) = (host_of(&fake, &["--ask=writes"]).await, Server::start(&[]).await);
    let client = server.client().await;
    let paused =
        client.run(Run::new("await tools.fake__echo(); text('paid')").mcp_server("fake").can_approve()).await.unwrap();
    let approval = resume(&paused).approve(&calls(&paused)[0].invocation_id);
    assert_has(bare.client().await.resume(approval.clone()).await.unwrap_err(), "still waits");
    assert_has(server.session().await.run(Script::resume(approval.clone())).await.unwrap_err(), "still waits");
    assert_eq!(client.resume(approval).await.unwrap().outcome.text(), "paid");
}
