//! The parts of `run_script` that let a client hold no state and decide nothing.

use tonic::Code;

use crate::support::{
    Server, Stream, assert_has,
    v1::{self, session_request::Request, session_response::Response, tool_result::Result as Answer},
};

/// What a script did until it ended or paused.
struct Ran {
    result: v1::ScriptResult,
    /// The input of each call that was carried out.
    made: Vec<String>,
    streamed: Vec<v1::Content>,
}

impl Ran {
    fn waiting(&self) -> &[v1::ToolCall] {
        &self.result.outcome.as_ref().unwrap().pending_calls
    }

    fn waiting_inputs(&self) -> Vec<&str> {
        self.waiting().iter().map(|call| call.input_json()).collect()
    }

    fn resume(&self, results: impl Into<Vec<v1::ToolResult>>) -> v1::RunScriptRequest {
        let continuation = self.result.continuation.clone();
        v1::RunScriptRequest { continuation, results: results.into(), ..Default::default() }
    }
}

fn start(source: &str) -> v1::RunScriptRequest {
    let tools = ["pay", "ship"].map(|name| v1::Tool { name: name.into(), ask: true, ..Default::default() });
    v1::RunScriptRequest { source: Some(source.into()), tools: tools.into(), ..Default::default() }
}

fn answer(call: &v1::ToolCall, result: Answer) -> v1::ToolResult {
    v1::ToolResult { invocation_id: call.invocation_id.clone(), result: Some(result), ..Default::default() }
}

fn approve(call: &v1::ToolCall) -> v1::ToolResult {
    answer(call, Answer::Approve(Default::default()))
}

/// Runs the request in a new stream. A tool returns its input, but has a further question if that is `"ask"`.
async fn run(server: &Server, request: v1::RunScriptRequest) -> Ran {
    let mut stream = Stream::open(server).await;
    stream.send(Request::RunScript(request)).await;
    let (mut made, mut streamed) = (Vec::new(), Vec::new());
    loop {
        match stream.next().await.unwrap() {
            Response::ToolCall(call) if call.needs_approval => {}
            Response::ToolCall(call) if call.input_json() == r#""ask""# => {
                stream.send(Request::ToolResult(answer(&call, Answer::Ask(Default::default())))).await;
            }
            Response::ToolCall(call) => {
                stream.answer(&call, call.input_json()).await;
                made.push(call.input_json().to_owned());
            }
            Response::Output(printed) => streamed.extend(printed.content),
            Response::ScriptResult(result) => return Ran { result, made, streamed },
            Response::Refused(refused) => panic!("{refused:?}"),
            _ => {}
        }
    }
}

#[tokio::test]
async fn decline_others_covers_the_calls_of_its_own_pause_and_no_later_one() {
    let server = Server::start(&[]).await;
    let source = "text((await Promise.all([1, 2].map(n => tools.pay(n).catch(e => e.message)))).join());
        await tools.pay(3)";
    let first = run(&server, start(source)).await;
    let request = first.resume([approve(&first.waiting()[0])]);
    let request = v1::RunScriptRequest { decline_others: Some("too much".into()), ..request };
    for expected in [&["1"][..], &[]] {
        let second = run(&server, request.clone()).await;
        assert_eq!(second.made, expected);
        assert_eq!(second.waiting_inputs(), ["3"]);
        assert_has(second.result.text, "1,the tool was not called, because the approval was declined: too much\n");
    }
}

#[tokio::test]
async fn a_no_for_the_rest_of_the_script_outlasts_a_pause_and_covers_one_tool() {
    let server = Server::start(&[]).await;
    let source = "for (const name of ['pay', 'pay', 'ship', 'pay']) text(await tools[name](7).catch(e => e.delivery))";
    let first = run(&server, start(source)).await;
    let no = v1::ToolResult { decline_rest_of_cell: true, ..answer(&first.waiting()[0], Answer::Error("no".into())) };
    let second = run(&server, first.resume([no])).await;
    assert_eq!(second.waiting()[0].name, "ship");
    // Another host has to replay the script, and knows the answer only from the ledger.
    server.stop().await;
    let ended = run(&Server::start(&[]).await, second.resume([approve(&second.waiting()[0])])).await;
    assert_eq!((ended.result.text.as_str(), ended.made.len()), ("not_sent\nnot_sent\n7\nnot_sent", 1));
}

#[tokio::test]
async fn a_further_question_about_an_approved_call_needs_an_answer_of_its_own() {
    let server = Server::start(&[]).await;
    let first = run(&server, start("await tools.pay('ask').catch(e => e.delivery)")).await;
    let yes = first.resume([approve(&first.waiting()[0])]);
    let second = run(&server, yes.clone()).await;
    assert_eq!(second.waiting_inputs(), [r#""ask""#]);
    assert_ne!(second.result.continuation, first.result.continuation);

    let repeat = run(&server, yes).await;
    assert_eq!((repeat.result.ignored_results.len(), repeat.waiting().len()), (1, 1));
    let no = answer(&second.waiting()[0], Answer::Error("no".into()));
    assert_eq!(run(&server, second.resume([no])).await.result.text, "not_sent");
}

#[tokio::test]
async fn stored_has_only_what_the_script_wrote_and_only_on_request() {
    let server = Server::start(&[]).await;
    let source = "store('a', 1); store('b', [2]); store('a', 3); throw 1";
    assert!(run(&server, start(source)).await.result.stored.is_empty());
    let stored = run(&server, v1::RunScriptRequest { return_stored: true, ..start(source) }).await.result.stored;
    assert_eq!((stored.len(), stored["a"].as_str(), stored["b"].as_str()), (2, "3", "[2]"));
}

#[tokio::test]
async fn streaming_stops_with_a_note_and_the_result_has_everything() {
    let server = Server::start(&[]).await;
    let request = start("for (let n = 0; n < 9; n++) text(n)");
    let ran = run(&server, v1::RunScriptRequest { stream_output: true, max_streamed_items: 3, ..request }).await;
    assert_eq!(Vec::from_iter(ran.streamed.iter().map(|item| item.note)), [false, false, true]);
    assert!(ran.result.text.ends_with("7\n8"), "{}", ran.result.text);
}

#[tokio::test]
async fn an_image_is_in_base64_or_left_out() {
    let server = Server::start(&[]).await;
    let request = start("image('data:image/svg+xml;charset=utf-8,%3Ca/>'); image('data:image/png;base64,!')");
    let ran = run(&server, v1::RunScriptRequest { stream_output: true, ..request }).await;
    for items in [ran.streamed, ran.result.outcome.unwrap().content] {
        assert_has(format!("{:?}", items[0]), r#""data:image/svg+xml;base64,PGEvPg==""#);
        assert_has(format!("{:?}", items[1]), "malformed");
    }
}

#[tokio::test]
async fn an_answer_that_contradicts_itself_is_refused_and_loses_nothing() {
    let server = Server::start(&[]).await;
    let paused = run(&server, start("await tools.pay(1)")).await;
    let call = &paused.waiting()[0];
    let failure = v1::ToolResult { delivery: v1::CallStatus::Failed.into(), ..answer(call, Answer::Error("".into())) };
    let requests = [
        v1::RunScriptRequest { decline_others: Some("no".into()), ..start("1") },
        v1::RunScriptRequest { decline_others: Some("x".repeat(16 * 1024 + 1)), ..paused.resume([]) },
        paused.resume([v1::ToolResult { decline_rest_of_cell: true, ..approve(call) }]),
        paused.resume([v1::ToolResult { decline_rest_of_cell: true, ..failure }]),
    ];
    let mut stream = Stream::open(&server).await;
    for request in requests {
        stream.send(Request::RunScript(request)).await;
        let refused = stream.refused().await;
        assert_eq!(refused.code, Code::InvalidArgument as i32);
        assert_has(refused.message, "decline_");
    }
    assert_eq!(run(&server, paused.resume([approve(call)])).await.made, ["1"]);
}

#[tokio::test]
async fn the_model_is_told_which_tools_ask_within_the_budget() {
    let server = Server::start(&[]).await;
    let describe = async |request| server.service().await.describe_tools(request).await.unwrap().into_inner();
    let tool = |name: &str, ask| v1::Tool { name: name.into(), ask, ..Default::default() };
    let request = v1::DescribeToolsRequest {
        tools: vec![tool("look", false), tool("pay", true), tool("ship-it", false)],
        asking_tools: vec!["ship-it".into(), "unknown".into()],
        ..Default::default()
    };
    assert_has(describe(request).await.description, "declined: pay, ship_it.\n");

    let tools = (0..2000).map(|n| tool(&format!("pay{n}"), true)).collect();
    let request = v1::DescribeToolsRequest { tools, max_tokens: Some(600), ..Default::default() };
    let described = describe(request).await;
    assert!(described.tokens <= 600, "{}", described.tokens);
    assert_has(described.description, "declined: pay0, ");
}

#[tokio::test]
async fn the_approved_calls_of_a_promise_all_are_made_though_another_is_declined() {
    let server = Server::start(&[]).await;
    for approved in 1..7 {
        let paused = run(&server, start("await Promise.all([0, 1, 2].map(n => tools.pay(n)))")).await;
        let is_approved = |call: &&v1::ToolCall| approved >> call.input_json().parse::<u8>().unwrap() & 1 == 1;
        let decide = |call| if is_approved(&call) { approve(call) } else { answer(call, Answer::Error("no".into())) };
        let ended = run(&server, paused.resume(Vec::from_iter(paused.waiting().iter().map(decide)))).await;
        let expected = Vec::from_iter(paused.waiting().iter().filter(is_approved).map(|call| call.input_json()));
        assert_eq!(ended.made, expected);
        assert_has(&ended.result.text, "declined: no");
        assert_eq!(ended.result.text.matches(": succeeded").count(), expected.len(), "{}", ended.result.text);
    }
}

#[tokio::test]
async fn a_no_that_waits_for_an_approved_call_outlasts_a_pause_and_a_late_yes() {
    let server = Server::start(&[]).await;
    let first = run(&server, start("await Promise.all([tools.pay(1), tools.pay('ask')])")).await;
    let (one, other) = (&first.waiting()[0], &first.waiting()[1]);
    let second = run(&server, first.resume([answer(one, Answer::Error("too much".into())), approve(other)])).await;
    assert_eq!(second.waiting_inputs(), [r#""ask""#]);

    server.stop().await;
    let server = Server::start(&[]).await;
    let late = run(&server, first.resume([approve(one)])).await;
    assert_eq!((late.made.len(), late.result.ignored_results.len(), late.waiting().len()), (0, 1, 1));
    let ended = run(&server, second.resume([answer(other, Answer::Error("other".into()))])).await;
    assert_has(ended.result.text, "declined: ");
}

#[tokio::test]
async fn a_no_outlasts_the_loss_of_its_stream_while_an_approved_call_runs() {
    let server = Server::start(&[]).await;
    let source = "(await Promise.all([1, 2].map(n => tools.pay(n).catch(error => error.delivery)))).join()";
    let paused = run(&server, start(source)).await;
    let (one, other) = (&paused.waiting()[0], &paused.waiting()[1]);
    let mut stream = Stream::open(&server).await;
    stream.send(Request::RunScript(paused.resume([answer(one, Answer::Error("no".into())), approve(other)]))).await;
    stream.started().await;
    assert_eq!(stream.call().await.invocation_id, other.invocation_id);
    drop(stream);
    let ended = run(&server, paused.resume([approve(one), approve(other)])).await;
    assert_eq!((ended.result.text.as_str(), ended.made.len()), ("not_sent,unknown", 0));
}

#[tokio::test]
async fn without_a_stream_an_approved_call_is_listed_before_its_script_learns_of_a_no() {
    let server = Server::start(&[]).await;
    let v1::RunScriptRequest { source, tools, .. } = start("await Promise.all([1, 2].map(n => tools.pay(n)))");
    let first = server.call_run(v1::RunRequest { source, tools, ..Default::default() }).await.unwrap();
    let resume = async |continuation, results| {
        let request = v1::ResumeRequest { continuation, results, ..Default::default() };
        server.service().await.resume(request).await.unwrap().into_inner()
    };
    let calls = first.outcome.unwrap().pending_calls;
    let second =
        resume(first.continuation, vec![answer(&calls[0], Answer::Error("no".into())), approve(&calls[1])]).await;
    let listed = second.outcome.unwrap().pending_calls;
    assert_eq!(Vec::from_iter(listed.iter().map(|call| (call.input_json(), call.approved))), [("2", true)]);
    let ended = resume(second.continuation, vec![answer(&listed[0], Answer::OutputJson("0".into()))]).await;
    let message = ended.outcome.unwrap().error.unwrap().message;
    assert_has(&message, "declined: no");
    assert_has(&message, "tools.pay(2): succeeded");
}
