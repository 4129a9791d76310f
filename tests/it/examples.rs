//! The Rust agent loop in `examples`, against the mock model. `.ci/check-packages` runs the other examples.

use serde_json::json;
use tokio::process::Command;

use crate::{
    mcp::listing,
    support::{Files, Server, assert_has, finish, mcp::FakeMcp, model::Model},
};

async fn check(command: &mut Command) {
    let (model, fake, files) = (Model::start().await, FakeMcp::start().await, Files::new());
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() }))]).await;
    let steps = json!([
        { "exec": "store('counts', await Promise.all(['keyboard', 'cable'].map(item => tools.stock({ item })))); for (const item of ['sofa']) await tools.stock({ item })" },
        { "exec": "const [a, b] = load('counts'); return (await tools.fake__echo({ n: a + b })).structuredContent.n" },
    ]);
    command.arg(steps.to_string()).env("CELLHOST_SERVER", &server.url).env("NO_PROXY", "127.0.0.1");
    command
        .env("OPENAI_BASE_URL", format!("{}/v1", model.origin))
        .envs([("OPENAI_API_KEY", "none"), ("OPENAI_MODEL", "mock")]);
    let (status, output, errors) = finish(command, "").await;
    assert_eq!((status, &*output), (0, "52\n"), "{errors}");

    let requests = model.requests(3).await;
    assert_has(&requests[0]["tools"][0]["function"]["description"], r#"stock(input: { item: \"keyboard\" | "#);
    assert_has(&requests[1]["messages"][2]["content"], "tools.stock was not called: input.item");
}

#[tokio::test]
#[ignore = "needs the example, which a plain `cargo test` builds"]
async fn the_rust_agent_answers() {
    check(&mut Command::new(std::path::Path::new(crate::support::BINARY).with_file_name("examples/agent"))).await;
}
