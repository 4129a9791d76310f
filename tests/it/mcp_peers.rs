//! The official MCP SDKs, as servers and as clients, and real descriptions of APIs. The programs are in `.ci/peers`.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{net::TcpStream, process::Command};

use crate::{
    mcp::{listing, open},
    oauth::{guarded_server, log_in},
    openapi::{PETS, pet_shop},
    support::{BINARY, Files, Server, assert_has, eventually, finish, free_port, said, web::FakeWeb},
};

const SDKS: [(&str, &str); 2] = [("python", "py"), ("node", "mjs")];

fn peer(name: &str) -> String {
    format!("{}/.ci/peers/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs a script with an official client, which accepts each question that does not have "no" in quotes.
async fn client((program, extension): (&str, &str), job: Value) -> Value {
    let (status, output, errors) =
        finish(Command::new(program).arg(peer(&format!("client.{extension}"))).arg(job.to_string()), "").await;
    assert_eq!(status, 0, "{errors}");
    serde_json::from_str(&output).unwrap()
}

#[tokio::test]
#[ignore = "needs Python, Node and the packages in .ci"]
async fn one_job_runs_across_both_sdks_on_both_transports_with_progress_and_questions() {
    let (files, mut servers, mut processes) = (Files::new(), json!({}), Vec::new());
    for (program, extension) in SDKS {
        let (script, port) = (peer(&format!("server.{extension}")), free_port());
        processes.push(
            Command::new(program)
                .args([&script, &port.to_string()])
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .unwrap(),
        );
        eventually(async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        servers[format!("{program}_stdio")] = json!({ "command": program, "args": [script] });
        servers[format!("{program}_http")] = json!({ "url": format!("http://127.0.0.1:{port}/mcp") });
    }
    let config = listing(&files, &servers);
    let source = "let n = 1; for (const { name } of ALL_TOOLS) if (name.endsWith('double')) n = (await tools[name]({ n })).structuredContent.result; text(n)";
    assert_eq!(said(&open(&Server::start(&["--mcp-config", &config]).await.client().await).await, source).await, "16");

    // Without a handshake, this SDK has only the newer way to ask. The host learns that from one failed call.
    let source = "text((await tools.python_http__confirm()).data.result); await tools.python_http__ask().catch(e => text(e.code));
        text((await tools.python_http__ask()).data.result)";
    let job =
        json!({ "command": [BINARY, "mcp", "--allow=*", "--mcp-config", config], "modern": false, "source": source });
    let told = client(SDKS[0], job).await["text"].to_string();
    assert!(told.starts_with(r#""accept\n-32600\naccept"#) && !told.contains("restarted"), "{told}");

    servers["python_http"]["handshake"] = true.into();
    let config = listing(&files, &servers);
    let source = "notify('begun'); for (const ask of [tools.python_stdio__ask, tools.python_http__ask, tools.node_stdio__ask, tools.node_http__ask]) content((await ask()).content)";
    for is_modern in [false, true] {
        let report = client(
            SDKS[usize::from(is_modern)],
            json!({ "command": [BINARY, "mcp", "--allow=*", "--mcp-config", config], "modern": is_modern, "source": source }),
        )
        .await;
        assert_eq!(report["text"], ["accept"; 4].join("\n"), "{report}");
        assert_has(&report["questions"][0], "The server python_stdio asks: Go on?");
        // The TypeScript client reports each round of questions as progress of its own, in no fixed place among ours.
        let mut progress: Vec<String> = serde_json::from_value(report["progress"].clone()).unwrap();
        progress.retain(|message| !message.starts_with("Fulfilling input required"));
        assert_eq!(progress, ["begun", "Asking (1 of 2)", "Asking (1 of 2)"]);
    }
}

#[tokio::test]
#[ignore = "needs Python, Node and the packages in .ci"]
async fn the_official_clients_approve_one_write_and_decline_another_on_both_revisions() {
    for (sdk, is_modern) in SDKS.into_iter().flat_map(|sdk| [(sdk, false), (sdk, true)]) {
        let files = Files::new();
        let config =
            listing(&files, &json!({ "files": { "command": "mcp-server-filesystem", "args": [files.path("")] } }));
        let source = format!(
            "for (const content of ['yes', 'no']) await tools.files__write_file({{ path: {} + content, content }})",
            json!(files.path(""))
        );
        let report = client(sdk, json!({ "command": [BINARY, "mcp", "--ledger", files.path("ledger"), "--mcp-config", config], "modern": is_modern, "source": source })).await;
        assert_has(&report["text"], "the user said no");
        assert_eq!(["yes", "no"].map(|name| std::fs::exists(files.path(name)).unwrap()), [true, false]);
        assert_eq!(report["version"] == "2026-07-28", is_modern, "{report}");
    }
}

#[tokio::test]
#[ignore = "needs Python, Node and the packages in .ci"]
async fn two_users_of_one_gateway_each_have_their_own_login_credential_and_store() {
    let ((crm, _), api, files) = (guarded_server().await, FakeWeb::start(pet_shop).await, Files::new());
    let shop = json!({ "openapi": files.write("pets.yaml", PETS), "url": api.origin, "headers": { "Authorization": "${credential:shop}" } });
    let flags = [
        "--mcp-config",
        &listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin) }, "shop": shop })),
        "--login-folder",
        &files.path("logins"),
    ];
    let own = [
        "--mcp-listen=127.0.0.1:0",
        "--token-file",
        &files.write("tokens", "ann ann\nbob bob"),
        "--allow-mcp=*",
        "--ask=writes",
    ];
    let (_server, mut log) = Server::start_logged(&[&flags[..], &own].concat()).await;
    let source = "const [me] = (await tools.crm__me()).structuredContent; text([me, load('me') ?? null, (await tools.shop__delete_pets_id({ id: me })).as]); store('me', me)";
    for is_modern in [true, false] {
        for (user, sdk) in ["ann", "bob"].into_iter().zip(SDKS) {
            log_in(&[&flags[..], &["--caller", user]].concat(), user).await;
            let headers = json!({ "Authorization": format!("Bearer {user}"), "X-Cellhost-Credential-Shop": format!("key-of-{user}") });
            let report = client(sdk, json!({ "url": log.url_of("mcp").await + "/mcp", "headers": headers, "modern": is_modern, "source": source })).await;
            let first_line = report["text"].as_str().unwrap().lines().next().unwrap();
            assert_eq!(first_line, format!(r#"["{user}",null,"[redacted]"]"#));
            assert_has(&report["questions"][0], "shop/delete_pets_id");
            assert_eq!(
                (api.last().line, api.last().header("authorization")),
                (format!("DELETE /pets/{user}"), &*format!("key-of-{user}"))
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Python, Node and the packages in .ci"]
async fn real_descriptions_load_whole_and_their_requests_pass_an_independent_validator() {
    let (status, output, errors) = finish(Command::new("python").args([&peer("check_apis.py"), BINARY]), "").await;
    assert_eq!(status, 0, "{output}{errors}");
}
