//! Real Codex with cellhost in place of its own code-mode host.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use crate::support::{
    BINARY, Server, assert_has, cellhost,
    codex::{AppServer, Codex},
};

async fn exercise(mut server: AppServer) {
    let tool = json!({ "name": "shout", "description": "", "inputSchema": { "type": "object" } });
    let thread =
        server.request("thread/start", json!({ "ephemeral": true, "dynamicTools": [tool] })).await["thread"]["id"]
            .take();
    let cell = |source: &str| json!([{ "exec": source }]);

    let calls = "store('said', await Promise.all(['a', 'b'].map(word => tools.shout({word})))); text('kept')";
    assert_has(server.turn(&thread, cell(calls)).await, "kept");
    assert_has(server.turn(&thread, cell("text(load('said'))")).await, r#"["A","B"]"#);
    // Only cellhost has this hint, so it also shows who ran the cell.
    assert_has(server.turn(&thread, cell("await tools.shuot({})")).await, "Did you mean tools.shout?");
    let stop = json!([{ "exec": "yield_control(); for (;;);" }, { "call": "wait", "with": { "cell_id": "4", "terminate": true } }]);
    assert_has(server.turn(&thread, stop).await, "Script terminated");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codex_runs_its_cells_over_tcp() {
    let (codex, host) =
        (Codex::set_up().await, Server::spawn(cellhost().args(["--listen", "grpc://127.0.0.1:0"])).await);
    exercise(AppServer::start(&codex, &codex.program, &["--code-mode-host", &host.url]).await).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codex_starts_a_link_to_cellhost_over_stdio() {
    let (codex, folder) = (Codex::set_up().await, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    // Codex looks beside its real file, so it cannot be a symbolic link itself.
    let program = folder.path().join("codex");
    fs::hard_link(&codex.program, &program).or_else(|_| fs::copy(&codex.program, &program).map(drop)).unwrap();
    symlink(BINARY, folder.path().join("codex-code-mode-host")).unwrap();
    exercise(AppServer::start(&codex, &program, &[]).await).await;
}
