//! Real grpcurl, which knows the API only through reflection.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use crate::support::{Server, assert_has, finish, soon};

fn grpcurl(server: &Server, data: Option<&str>, target: &[&str]) -> Command {
    let mut command = Command::new("grpcurl");
    command.arg("-plaintext").args(data.into_iter().flat_map(|data| ["-d", data])).arg(server.address()).args(target);
    command.kill_on_drop(true);
    command
}

async fn output(server: &Server, data: Option<&str>, target: &[&str]) -> String {
    let (status, output, errors) = finish(&mut grpcurl(server, data, target), "").await;
    assert_eq!(status, 0, "{errors}");
    output
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn the_readmes_lines_show_42() {
    let server = Server::start(&[]).await;
    let requests =
        [("Run", r#"{"source":"text(6*7)"}"#), ("Session", r#"{"execute":{"source":"notify(1); text(6*7)"}}"#)];
    for (method, data) in requests {
        assert_has(
            output(&server, Some(data), &[&format!("cellhost.v1.CellService/{method}")]).await,
            r#""text": "42""#,
        );
    }
    assert_has(output(&server, None, &["grpc.health.v1.Health/Check"]).await, r#""SERVING""#);
    assert_has(
        output(&server, None, &["describe", "cellhost.v1.ToolCall"]).await,
        "// A UUID. The ToolResult for this call",
    );
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn a_tool_call_is_answered_with_two_commands() {
    let server = Server::start(&[]).await;
    let run = r#"{"source":"text(await tools.double(21))","tools":[{"name":"double"}]}"#;
    assert_has(include_str!("../../README.md"), run);
    let paused: Value =
        serde_json::from_str(&output(&server, Some(run), &["cellhost.v1.CellService/Run"]).await).unwrap();
    let result = json!({ "invocationId": paused["outcome"]["pendingCalls"][0]["invocationId"], "outputJson": "42" });
    let resume = json!({ "continuation": paused["continuation"], "results": [result] }).to_string();
    assert_has(output(&server, Some(&resume), &["cellhost.v1.CellService/Resume"]).await, r#""text": "42""#);
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn a_tool_call_is_answered_in_conversation() {
    let server = Server::start(&[]).await;
    let mut command = grpcurl(&server, Some("@"), &["cellhost.v1.CellService/Session"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdin, mut lines) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut receive = async |kind: &str| {
        let mut message = String::new();
        loop {
            message += &soon(lines.next_line()).await.unwrap().unwrap();
            match serde_json::from_str::<Value>(&message).map(|mut whole| whole[kind].take()) {
                Ok(Value::Null) => message.clear(),
                Ok(wanted) => return wanted,
                Err(_) => {}
            }
        }
    };

    let execute = json!({ "execute": { "source": "text(await tools.double(21))", "tools": [{ "name": "double" }] } });
    stdin.write_all(execute.to_string().as_bytes()).await.unwrap();
    let call = receive("toolCall").await;
    assert_eq!(call["inputJson"], "21");
    let result = json!({ "tool_result": { "invocation_id": call["invocationId"], "output_json": "42" } });
    stdin.write_all(result.to_string().as_bytes()).await.unwrap();
    assert_eq!(receive("outcome").await["content"], json!([{ "text": "42" }]));
    drop(stdin);
    assert!(soon(child.wait()).await.unwrap().success());
}
