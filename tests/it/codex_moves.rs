//! On real Codex: conversations that move between hosts, and Codex as it is deployed.

use cellhost::client::{Client, Code, ItemKind, Prompt, Tool, Transcript, TurnErrorKind, TurnStatus};
use futures_util::future::join_all;
use serde_json::json;

use crate::{
    mcp::listing,
    support::{
        Files, Server, assert_has, assert_refused,
        codex::Codex,
        eventually,
        mcp::FakeMcp,
        soon,
        turns::{prompt, result_of, script},
        v1,
    },
};

/// Two homes, and the ledger that their hosts share.
struct Homes {
    codex: [Codex; 2],
    files: Files,
}

impl Homes {
    async fn new() -> Self {
        let first = Codex::set_up().await;
        Self { codex: [first.sibling(), first], files: Files::new() }
    }

    async fn host(&self, index: usize, flags: &[&str]) -> Server {
        self.codex[index].host(&[&["--ledger", &self.files.path("ledger"), "--ledger-lease=4s"], flags].concat()).await
    }

    fn histories(&self) -> String {
        self.codex.iter().flat_map(Codex::histories).collect()
    }
}

async fn say(client: &Client, key: &str, text: &str) -> String {
    result_of(client, Prompt::new(text).conversation(key)).await.text
}

async fn exec(client: &Client, key: &str, source: &str) -> String {
    result_of(client, script(json!([{ "exec": source }])).conversation(key)).await.text
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversation_moves_with_its_history_tools_and_store() {
    let homes = Homes::new().await;
    let hosts = [homes.host(0, &[]).await, homes.host(1, &[]).await];
    let [a, b] = [hosts[0].client().await, hosts[1].client().await];
    let tool = Tool::new("t", |_| async { Ok(json!(1)) }).input_schema(&json!({ "type": "object", "required": ["n"] }));
    result_of(&a, Prompt::new("1").conversation("k").tool(tool)).await;
    for (client, text) in [(&b, "2"), (&b, "3"), (&a, "4"), (&b, "5")] {
        say(client, "k", text).await;
    }
    assert_eq!(say(&a, "k", "6").await, "1+2+3+4+5+6");
    let requests = homes.codex[0].model.requests(6).await;
    assert_eq!(requests[5].to_string().matches("moved to another host").count(), 4);
    assert!(requests.iter().all(|request| request["prompt_cache_key"] == requests[0]["prompt_cache_key"]));
    assert_has(exec(&b, "k", "await tools.t({})").await, "was not called");

    exec(&a, "k", "store('n', 1)").await;
    result_of(&b, Prompt::new("changed").conversation("k").instructions("NEW").update_if_changed()).await;
    a.close_conversation("k").await.unwrap();
    eventually(async || !b.get_conversation("k").await.unwrap().loaded).await;
    a.fork_conversation("k", "fork", None).await.unwrap();
    assert_has(exec(&a, "k", "store('n', load('n') + 1); text('n=' + load('n'))").await, "n=2");
    assert_has(exec(&b, "fork", "text('n=' + load('n'))").await, "n=1");
    let items = |client: Client| async move { format!("{:?}", client.list_items(Transcript::of("k")).await.unwrap()) };
    assert_eq!(items(a).await, items(b).await);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_deleted_conversation_leaves_no_file_even_on_a_host_that_was_down() {
    let homes = Homes::new().await;
    let (a, b) = (homes.host(0, &[]).await, homes.host(1, &[]).await);
    for host in [&a, &b] {
        for key in ["while up", "while down", "kept"] {
            say(&host.client().await, key, &key.to_uppercase()).await;
        }
    }
    a.client().await.delete_conversation("while up").await.unwrap();
    eventually(async || !homes.histories().contains("WHILE UP")).await;
    b.kill().await;
    a.client().await.delete_conversation("while down").await.unwrap();
    assert_eq!(say(&a.client().await, "while down", "anew").await, "anew");
    assert_has(homes.histories(), "WHILE DOWN");
    let _b = homes.host(1, &[]).await;
    eventually(async || !homes.histories().contains("WHILE DOWN")).await;
    assert_eq!(homes.codex[1].histories().len(), 1);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_write_that_was_in_flight_at_a_kill_is_listed_and_the_model_is_told() {
    let (homes, mcp) = (Homes::new().await, FakeMcp::start().await);
    mcp.script(|request| (request["method"] == "tools/call").then(|| String::new().into()));
    let flags = ["--mcp-config", &listing(&homes.files, &json!({ "fake": mcp.stdio() })), "--allow-mcp=*"];
    let (a, b) = (homes.host(0, &flags).await, homes.host(1, &flags).await);
    let charge =
        || script(json!([{ "exec": "await tools.fake__echo({ cents: 5 })" }])).conversation("k").request_id("r");
    result_of(&a.client().await, Prompt::new("before").conversation("k").mcp_server("fake")).await;
    let _running = a.client().await.run_turn(charge()).await.unwrap();
    mcp.received("tools/call", 1).await;
    a.kill().await;

    let client = b.client().await;
    let TurnStatus::Failed(error) = result_of(&client, charge()).await.status else { panic!() };
    assert!(error.outcome_unknown && error.kind == TurnErrorKind::LinkLost);
    let text = say(&client, "k", "after").await;
    assert!(text.starts_with("before+[") && text.ends_with("]+after"), "{text}");
    assert_has(homes.codex[0].model.latest_with("after").unwrap(), "fake__echo (made: 1, without a result: 1)");
    client.fork_conversation("k", "fork", None).await.unwrap();
    for key in ["k", "fork"] {
        let items = client.list_items(Transcript::of(key)).await.unwrap().items;
        let place = items.iter().position(|item| item.kind == ItemKind::ToolCall).unwrap();
        let (script, call, next) = (&items[place - 1], &items[place], &items[place + 1]);
        assert_eq!((script.kind, &*call.input_json, &*next.text), (ItemKind::Script, r#"{"cents":5}"#, "after"));
        assert_has(call.error.as_ref().unwrap(), "may have taken effect");
    }
    assert_eq!(mcp.received("tools/call", 0).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_call_that_is_open_when_its_turn_completes_is_listed_with_that_turn() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let (client, (called, mut was_called)) = (host.client().await, tokio::sync::watch::channel(false));
    let slow = Tool::new("slow", move |_| {
        called.send_replace(true);
        std::future::pending()
    });
    let waiting = script(json!([{ "exec": "await tools.slow({})" }, { "say": "enough" }])).conversation("k").tool(slow);
    let steer = async {
        was_called.wait_for(|called| *called).await.unwrap();
        let turn = client.get_conversation("k").await.unwrap().running_turn_id.unwrap();
        let request = v1::SteerTurnRequest { turn_id: turn, prompt: "stop".into(), ..Default::default() };
        host.agents().await.steer_turn(request).await.unwrap();
    };
    tokio::join!(result_of(&client, waiting), steer);
    // Codex writes the call into its history only after the turn's end.
    for _ in 0..2 {
        let items = client.list_items(Transcript::of("k")).await.unwrap().items;
        let places = |kind| Vec::from_iter((0..items.len()).filter(|&place| items[place].kind == kind));
        let [call] = places(ItemKind::ToolCall)[..] else { panic!("{items:?}") };
        assert!(call < places(ItemKind::Usage)[0] && items[call].turn_id == items[0].turn_id);
        say(&client, "k", "next").await;
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn two_hosts_on_one_home_run_each_request_once() {
    let codex = Codex::set_up().await;
    let hosts = [codex.host(&[]).await, codex.host(&[]).await];
    let clients = [hosts[0].client().await, hosts[1].client().await];
    let turn = |text: &str| Prompt::new(text).conversation("k").request_id(text);
    for text in ["1", "2", "3"] {
        let results = join_all(clients.iter().map(|client| result_of(client, turn(text)))).await;
        assert_eq!(results[0].text, results[1].text);
    }
    for (client, text) in clients.iter().cycle().zip(["4", "5", "6"]) {
        result_of(client, turn(text)).await;
    }
    assert_eq!(say(&clients[1], "k", "7").await, "1+2+3+4+5+6+7");
    let requests = codex.model.requests(7).await;
    assert!(
        requests.len() == 7
            && requests.iter().all(|request| request["prompt_cache_key"] == requests[0]["prompt_cache_key"])
    );
    eventually(async || codex.histories().len() == 1).await;
    clients[0].delete_conversation("k").await.unwrap();
    eventually(async || codex.histories().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn hosts_that_share_an_attached_codex_take_turns_and_outlive_each_other() {
    let codex = Codex::set_up().await;
    let (_app_server, socket) = codex.listen();
    let flags = ["--app-server", &format!("unix://{}", socket.display()), "--ledger-lease=4s"];
    let (a, b) = (Server::start(&flags).await, Server::start(&flags).await);
    let tools = vec![v1::Tool { name: "t".into(), ..Default::default() }];
    let calling = |serial: u8| v1::RunTurnRequest {
        tools: tools.clone(),
        ..prompt("k", json!([{ "call": "t", "with": { "n": serial } }]))
    };
    for (serial, (host, other)) in (0..).zip([(&a, &b), (&b, &a), (&a, &b)]) {
        host.until_agent_is(true).await;
        other.until_agent_is(true).await;
        let mut events = host.run_turn(calling(serial)).await.unwrap();
        let call = events.call().await;
        other.complete_call(&events.turn_id, &call.invocation_id, &format!("[{serial}]")).await.unwrap();
        assert_eq!(events.ending().await, format!("COMPLETED [{serial}]"));
    }
    let mut events = a.run_turn(calling(9)).await.unwrap();
    events.call().await;
    a.kill().await;
    let next = Prompt::new("next").conversation("k").queue_if_busy();
    assert!(result_of(&b.client().await, next).await.text.ends_with("]+next"));
    assert_eq!(b.client().await.list_turns("k", 0, None).await.unwrap().turns.len(), 5);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_goal_moves_and_its_turns_hold_the_conversation() {
    let homes = Homes::new().await;
    let (a, b) = (homes.host(0, &["--allow-tool=goals"]).await, homes.host(1, &["--allow-tool=goals"]).await);
    let steps = json!([{ "exec": "await tools.goals__create_goal({ objective: 'THE-GOAL' })" }, { "say": "set" }, { "hang": 1 }, { "hang": 2 }]);
    let first = a.client().await.run_turn(script(steps).conversation("k").goals(true)).await.unwrap();
    let asked_for = first.control().id().to_owned();
    assert_eq!(soon(first.finish()).await.unwrap().text, "set");
    let running =
        async |host: &Server| Some(host.describe("k").await.unwrap().running_turn_id).filter(|id| !id.is_empty());
    eventually(async || running(&b).await.is_some_and(|id| id != asked_for)).await;
    assert_refused(b.client().await.run_turn(Prompt::new("x").conversation("k")).await.unwrap_err(), Code::ABORTED);
    b.interrupt_turn(&running(&b).await.unwrap()).await;
    eventually(async || running(&b).await.is_none()).await;

    let steps = json!([{ "exec": "text(await tools.goals__get_goal({}))" }, { "hang": 3 }]);
    let _second = b.client().await.run_turn(script(steps).conversation("k")).await.unwrap();
    eventually(async || homes.codex[0].model.latest_with(r#"\"objective\":\"THE-GOAL\""#).is_some()).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversation_follows_codexs_config_and_a_broken_one_is_named() {
    let codex = Codex::set_up().await;
    let (host, mut log) = codex.logged_host(&[]).await;
    let client = host.client().await;
    say(&client, "k", "one").await;
    client.close_conversation("k").await.unwrap();
    codex.edit_config(|config| {
        config.replace("provider = 'mock'", "provider = 'new'").replace("providers.mock", "providers.new")
    });
    assert_eq!(say(&client, "k", "two").await, "one+two");

    for (damage, named) in [("\nmodel = [", "config.toml:"), ("\nsandbox_mode = 'nowhere'", "nowhere")] {
        codex.edit_config(|config| config + damage);
        assert_refused(client.run_turn(Prompt::new("x").conversation("new")).await.unwrap_err(), Code::UNAVAILABLE);
        assert_has(log.find(named).await, "cannot use its config");
        codex.edit_config(|config| config.replace(damage, ""));
    }
    assert_eq!(say(&client, "new", "mended").await, "mended");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_model_cannot_ask_the_user_and_a_full_window_is_not_charged() {
    let codex = Codex::set_up().await;
    let host = codex.host(&["--caller-max-tokens=1000"]).await;
    let client = host.client().await;
    for model in ["mock".into(), client.list_models().await.unwrap().remove(0).id] {
        let tools =
            result_of(&client, script(json!([{ "exec": "text(ALL_TOOLS.map(tool => tool.name))" }])).model(model))
                .await;
        let request = codex.model.latest_with("ALL_TOOLS.map").unwrap();
        assert!(tools.text.contains("Script completed") && !tools.text.contains("user_input"), "{}", tools.text);
        assert!(!request.contains(r#""name":"request_user_input"#));
    }
    let steps = json!([{ "exec": "1" }, { "fail": "context_length_exceeded" }]);
    let usage = result_of(&client, script(steps).conversation("k")).await.usage.unwrap();
    assert_eq!((usage.input, usage.output), (20, 5));
    assert_eq!(result_of(&client, Prompt::new("after").conversation("k")).await.status, TurnStatus::Completed);
}
