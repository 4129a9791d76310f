//! What rules, the ledger, suspending and a large API cost.
//!
//! `cargo bench --bench calls -- [rules] [durable] [suspend] [api]`. The last needs `npm install --prefix .ci`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark fails by panicking")]

#[allow(dead_code, reason = "shared with another benchmark")]
#[path = "load/meter.rs"]
mod meter;
#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::Instant;

use cellhost::client::{Describe, Execute, Observation, Resume, Run, State, Tool};
use serde_json::json;
use support::{
    Files, PARK, Server,
    mcp::FakeMcp,
    said,
    web::{FakeWeb, json_response},
};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for part in ["rules", "durable", "suspend", "api"]
        .into_iter()
        .filter(|part| named.is_empty() || named.iter().any(|name| name == part))
    {
        println!("## {part}");
        match part {
            "rules" => rules().await,
            "durable" => durable().await,
            "suspend" => suspend().await,
            _ => api().await,
        }
    }
}

/// The CPU time of the server and its cells for each step, in milliseconds.
async fn cpu_of(server: &Server, steps: usize, mut step: impl AsyncFnMut()) -> f64 {
    let before = meter::cpu_millis(server);
    for _ in 0..steps {
        step().await;
    }
    (meter::cpu_millis(server) - before) / steps as f64
}

/// Each of the ten rules names the tool, and has a condition that must be evaluated and is false.
async fn rules() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    files.write("mcp.json", json!({ "mcpServers": { "fake": fake.stdio() } }).to_string());
    let mut least = [f64::MAX; 2];
    for round in 0..10 {
        let rules = (0..10 * (round % 2))
            .map(|n| format!("[[rules]]\ntools = 'fake/e*'\nwhen = 'input.n < -{n}'\nthen = 'deny'\n"));
        let server = Server::start(&[
            "--config",
            &files.write("c.toml", format!("mcp_config = 'mcp.json'\n{}", rules.collect::<String>())),
        ])
        .await;
        let session = server.client().await.session().mcp_server("fake").open().await.unwrap();
        let source =
            "for (let n = 0; n < 5000; n++) await tools.fake__echo({ n, note: 'a small input' }); text('done')";
        least[round % 2] = least[round % 2]
            .min(cpu_of(&server, 1, async || assert_eq!(said(&session, source).await, "done")).await / 5.0);
    }
    println!("a call takes {:.0} µs of CPU, and ten rules add {:.1} µs", least[0], least[1] - least[0]);
}

async fn durable() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = files.write("mcp.json", json!({ "mcpServers": { "fake": fake.stdio() } }).to_string());
    let server = Server::start(&["--mcp-config", &servers, "--ledger", &files.path("ledger")]).await;
    let client = server.client().await;
    for tool in ["fake__echo", "own"] {
        let mut costs = Vec::new();
        for steps in [300, 3000] {
            let (id, source) =
                (format!("{tool} {steps}"), format!("for (let n = 0; n < {steps}; n++) await tools.{tool}({{ n }})"));
            let whole_run = async || {
                let mut state = client
                    .run(Run::new(&source).mcp_server("fake").tool(Tool::declared("own")).run_id(&id))
                    .await
                    .unwrap()
                    .outcome
                    .state;
                while let State::Pending(calls) = state {
                    state = client
                        .resume(Resume::of_run(&id).output(&calls[0].invocation_id, &json!(1)))
                        .await
                        .unwrap()
                        .outcome
                        .state;
                }
                assert_eq!(state, State::Completed);
            };
            costs.push(cpu_of(&server, 1, whole_run).await);
        }
        println!("300 steps of tools.{tool}: {:.0} ms of CPU; 3,000: x{:.1}", costs[0], costs[1] / costs[0]);
    }
}

async fn suspend() {
    let server = Server::start(&[]).await;
    let page = Tool::new("page", |_| async { Ok((0..1300).map(|_| uuid::Uuid::new_v4().to_string()).collect()) });
    let session = server.client().await.session().tool(page).open().await.unwrap();
    let (source, began) =
        (format!("for (let n = 0; n < 200; n++) await tools.page(n); yield_control(); {PARK}"), Instant::now());
    let mut cell =
        session.execute(Execute::new(source).suspendable().observation(Observation::default())).await.unwrap();
    assert_eq!(cell.wait().await.unwrap().state, State::Yielded);
    cell.suspend().await.unwrap();
    println!("200 pages of 50 KB and one suspension: {:.2?}", began.elapsed());
}

async fn api() {
    let description =
        concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/node_modules/@octokit/openapi/generated/api.github.com.json");
    let (api, files) = (FakeWeb::start(|_| json_response(200, r#"{"number":7}"#)).await, Files::new());
    let servers = files.write(
        "mcp.json",
        json!({ "mcpServers": { "gh": { "openapi": description, "url": api.origin } } }).to_string(),
    );
    let server = Server::start(&["--mcp-config", &servers]).await;
    let client = server.client().await;
    let describe =
        async |tokens| client.describe_tools(Describe::default().mcp_server("gh").max_tokens(tokens)).await.unwrap();
    let session = client.session().mcp_server("gh").open().await.unwrap();
    println!(
        "the start with GitHub's API: {:.0} ms of CPU, and {:.0} MiB at the peak",
        meter::cpu_millis(&server),
        meter::server_peak(&server)
    );
    println!(
        "its description: {} tokens; {} with every tool declared",
        describe(10_000).await.tokens,
        describe(u64::MAX).await.tokens
    );

    let source = "text(describeTool(searchTools('create an issue', 3)[0].name)); await tools.gh__issues_create({ owner: 'o', repo: 'r', body: { title: 't' } })";
    let printed = said(&session, source).await;
    assert!(printed.contains("gh__issues_create("), "{printed}");
    let cost = cpu_of(&server, 200, async || assert_eq!(said(&session, source).await, printed)).await;
    println!(
        "a cell that searches, describes and calls: {cost:.1} ms of CPU, and {} tokens of output",
        printed.len() / 4
    );

    for (name, options) in [("a plain call", "{}"), ("a call for the whole response", "{ response: true }")] {
        let source = format!(
            "for (let n = 0; n < 200; n++) await tools.gh__issues_get({{ owner: 'o', repo: 'r', issue_number: n }}, {options}); 1"
        );
        let cost = cpu_of(&server, 20, async || assert_eq!(said(&session, &source).await, "1")).await;
        println!("{name}, one of 200 in a row: {:.3} ms of CPU", cost / 200.0);
    }

    let plain = client.session().open().await.unwrap();
    let mut costs = Vec::new();
    for session in [&plain, &session] {
        costs.push(cpu_of(&server, 3000, async || assert_eq!(said(session, "text(1)").await, "1")).await);
    }
    println!("a trivial cell: {:.3} ms of CPU; with the API on offer x{:.2}", costs[0], costs[1] / costs[0]);
}
