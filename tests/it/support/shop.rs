//! A few typed tools, and a log of the calls that have reached them.

use std::sync::Arc;

use cellhost::client::{Client, Session, SessionBuilder, Tool, ToolFailure};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{assert_has, said};

#[derive(Clone, Default)]
pub struct Shop(Arc<Mutex<Vec<String>>>);

fn object(properties: Value, required: &[&str]) -> Value {
    json!({ "type": "object", "properties": properties, "required": required })
}

impl Shop {
    /// A tool that answers with this JSON. With `None` it echoes its input.
    fn tool(&self, name: &'static str, schema: Value, answer: Option<&'static str>) -> Tool {
        let log = self.0.clone();
        let handler = move |call: cellhost::client::ToolCall| {
            let input = call.input_json.unwrap_or_else(|| "null".into());
            log.lock().push(format!("{name} {input}"));
            let answer = match name {
                "lose" => Err(ToolFailure::unknown("the line went dead").into()),
                _ if input.contains("bounce") => Err(ToolFailure::new("it bounced").into()),
                _ => Ok(answer.map_or(input, Into::into)),
            };
            async { answer }
        };
        Tool::with_json_text(name, handler).input_schema(&schema)
    }

    pub fn tools(&self) -> Vec<Tool> {
        let (text, whole, any) = (json!({ "type": "string" }), json!({ "type": "integer" }), json!({}));
        let place = json!({ "enum": ["ams", "nyc"] });
        let edit = object(json!({ "old": text, "new": text }), &[]);
        let page = r#"{"items":[{"id":1,"total":5},{"id":2,"total":7,"gift":true}],"next_cursor":"b","by_id":{"a":{"n":1},"b":{"n":2}}}"#;
        let listed = r#"{"content":[{"type":"text","text":"{\"rows\":[{\"id\":9007199254740993}]}"}]}"#;
        let file = r#"{"content":[{"type":"text","text":"a\nb"}],"structuredContent":{"content":"a\nb"}}"#;
        vec![
            self.tool("echo", any.clone(), None),
            self.tool("lose", any.clone(), None),
            self.tool("find", any.clone(), Some(r#"{"id":9007199254740993,"huge":-123456789012345678901234567890}"#))
                .read_only(),
            self.tool("remove", object(json!({ "id": whole }), &["id"]), None),
            self.tool(
                "orders",
                object(json!({ "customer": { "type": ["string", "number", "null"] } }), &[]),
                Some(page),
            )
            .read_only(),
            self.tool("user", any.clone(), Some(r#"{"id":1,"name":"Ann","etag":"x"}"#))
                .output_schema(&object(json!({ "id": whole, "name": text, "nickname": text }), &[]))
                .read_only(),
            self.tool("ticket", any.clone(), Some(r#"{"status":"open","sku":"7","notes":"a: 1\nb: 2"}"#))
                .output_schema(&object(json!({ "status": { "enum": ["open", "cancelled"] } }), &[]))
                .read_only(),
            self.tool("update", object(json!({ "id": whole, "name": text }), &[]), None),
            self.tool("mail", object(json!({ "to": text, "body": text }), &["to"]), None),
            self.tool(
                "edit",
                object(json!({ "dryRun": { "type": "boolean" }, "edits": { "items": edit } }), &[]),
                None,
            ),
            self.tool("move", object(json!({ "from": place, "n": whole }), &["from", "n"]), None),
            self.tool(
                "upload",
                object(json!({ "file": { "type": "string", "contentEncoding": "base64" }, "rest": any }), &[]),
                None,
            ),
            self.tool("pay", object(json!({ "id": whole }), &[]), None).ask(),
            self.tool("list", any.clone(), Some(listed)).mcp_results().read_only(),
            self.tool("read", any, Some(file)).mcp_results().read_only(),
        ]
    }

    pub fn session(&self, client: &Client) -> SessionBuilder {
        self.tools().into_iter().fold(client.session(), SessionBuilder::tool)
    }

    /// The calls since this was last asked, each as its tool's name and its input.
    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    /// Each script must say exactly that, and so get no note.
    pub async fn expect_exactly(&self, session: &Session, rows: &[(&str, &str)]) {
        for (source, expected) in rows {
            assert_eq!(said(session, source).await, *expected, "{source}");
        }
        self.take_calls();
    }

    /// Each script must say this among other things, and send no call to a tool that writes.
    pub async fn expect_caught(&self, session: &Session, rows: &[(&str, &str)]) {
        for (source, part) in rows {
            assert_has(format!("{source}\n=> {}", said(session, source).await).split_off(source.len()), part);
            let mut calls = self.take_calls();
            calls.retain(|call| {
                !["find", "orders", "user", "ticket", "list", "read"].iter().any(|name| call.starts_with(name))
            });
            assert_eq!(calls, [""; 0], "{source}");
        }
    }
}
