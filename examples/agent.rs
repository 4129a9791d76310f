//! An agent loop with code mode: the model gets one tool, `exec`, and its scripts call ours.
//!
//! Usage: `cargo run --example agent -- PROMPT`. `docs/code-mode.md` has the variables.

use std::env;

use anyhow::{Context, bail};
use cellhost::client::{Client, Describe, Script, Tool};
use serde_json::{Value, json};

const MOST_TURNS: usize = 10;

fn stock() -> Tool {
    let counts = json!({ "keyboard": 12, "monitor": 0, "cable": 40 });
    let input = json!({ "type": "object", "properties": { "item": { "enum": ["keyboard", "monitor", "cable"] } }, "required": ["item"] });
    let tool = Tool::new("stock", move |call| {
        let count = counts[call.input.unwrap_or_default()["item"].as_str().unwrap_or_default()].clone();
        async { Ok(count) }
    });
    tool.description("How many of an item are in stock.")
        .input_schema(&input)
        .output_schema(&json!({ "type": "number" }))
}

async fn complete(http: &reqwest::Client, messages: &[Value], exec: &Value) -> anyhow::Result<Value> {
    let base = env::var("OPENAI_BASE_URL").unwrap_or_else(|_| "https://api.openai.com/v1".into());
    let model = env::var("OPENAI_MODEL").context("OPENAI_MODEL")?;
    let request = http
        .post(format!("{base}/chat/completions"))
        .bearer_auth(env::var("OPENAI_API_KEY").context("OPENAI_API_KEY")?);
    let response = request.json(&json!({ "model": model, "messages": messages, "tools": [exec] })).send().await?;
    Ok(response.error_for_status()?.json::<Value>().await?["choices"][0]["message"].take())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let prompt = env::args().nth(1).context("give a prompt")?;
    let client =
        Client::connect(&env::var("CELLHOST_SERVER").unwrap_or_else(|_| "http://127.0.0.1:50051".into())).await?;
    let described = client.describe_tools(Describe::default().tool(stock()).mcp_server("*")).await?;
    let function =
        json!({ "name": "exec", "description": described.description, "parameters": described.input_schema });
    let exec = json!({ "type": "function", "function": function });
    let session = client.session().tool(stock()).mcp_server("*").open().await?;

    #[allow(deprecated, reason = "this crate builds reqwest with no other provider")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let http = reqwest::Client::builder().build()?;
    let mut messages = vec![json!({ "role": "user", "content": prompt })];
    for _ in 0..MOST_TURNS {
        let reply = complete(&http, &messages, &exec).await?;
        let Some(calls) = reply["tool_calls"].as_array().filter(|calls| !calls.is_empty()) else {
            println!("{}", reply["content"].as_str().unwrap_or_default());
            return Ok(());
        };
        messages.push(reply.clone());
        for call in calls {
            let arguments: Value = serde_json::from_str(call["function"]["arguments"].as_str().unwrap_or_default())?;
            let source = arguments["source"].as_str().context("the model gave no source")?;
            let output = session.run(Script::new(source)).await?.text;
            messages.push(json!({ "role": "tool", "tool_call_id": call["id"], "content": output }));
        }
    }
    bail!("no answer after {MOST_TURNS} turns")
}
