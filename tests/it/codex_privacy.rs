//! On real Codex: a turn gets nothing that is the operator's or another caller's.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use cellhost::client::{Code, Consent, Prompt, Sandbox};
use serde_json::json;

use crate::{
    codex_workspace::{shell, write},
    support::{
        Files, Server, assert_has, assert_refused,
        codex::Codex,
        turns::{result_of, script},
    },
};

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_operators_instructions_reach_no_turn_unless_they_are_shared() {
    let codex = Codex::set_up().await;
    let converse = async |flags: &[&str], word: &str| {
        let host = codex.host(flags).await;
        let text = result_of(&host.client().await, Prompt::new(word).conversation("k")).await.text;
        host.stop().await;
        text
    };
    converse(&[], "one").await;
    write(codex.home.path(), "AGENTS.md", "OPERATORS-WORDS");
    write(codex.home.path(), "skills/own/SKILL.md", "---\nname: own\ndescription: OPERATORS-SKILL\n---\nText");
    assert_eq!(converse(&[], "two").await, "one+two");
    let host = codex.host(&["--allow-tool=shell"]).await;
    result_of(&host.client().await, Prompt::new("use $own").shell(true)).await;
    result_of(&host.client().await, Prompt::new("first").conversation("new")).await;
    host.client().await.fork_conversation("new", "fork", None).await.unwrap();
    host.stop().await;

    let (_app_server, socket) = codex.listen();
    let attached = Server::start(&["--app-server", &format!("unix://{}", socket.display())]).await;
    attached.until_agent_is(true).await;
    assert_refused(attached.client().await.run_turn(Prompt::new("x")).await.unwrap_err(), Code::PERMISSION_DENIED);
    assert_eq!(codex.model.latest_with("OPERATORS-"), None);

    let sharing = codex.host(&["--allow-codex-instructions", "--allow-tool=shell"]).await;
    assert_eq!(result_of(&sharing.client().await, Prompt::new("next").conversation("fork")).await.text, "first+next");
    result_of(&sharing.client().await, Prompt::new("shared, use $own").shell(true)).await;
    let request = codex.model.latest_with("shared, use").unwrap();
    ["OPERATORS-WORDS", "OPERATORS-SKILL"].iter().for_each(|part| assert_has(&request, part));
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_shell_cannot_read_what_is_the_hosts_or_another_callers() {
    let (codex, files) = (Codex::set_up().await, Files::new());
    fs::set_permissions(&codex.home, fs::Permissions::from_mode(0o755)).unwrap();
    for (name, text) in [("ann/file", "ANNS-OWN"), ("bob/file", "SECRET"), ("logins/file", "SECRET")] {
        write(files.path("").as_ref(), name, text);
    }
    let (ann, root) = (files.path("ann"), files.path(""));
    // Kubernetes keeps a secret in a folder that a link names, and makes a new folder for each update.
    let update_tokens = |version: &str| {
        write(root.as_ref(), &format!("secret/{version}/tokens"), "ann ann\nbob SECRET");
        symlink(version, files.path("link")).unwrap();
        fs::rename(files.path("link"), files.path("secret/..data")).unwrap();
    };
    update_tokens("..1");
    symlink("..data/tokens", files.path("secret/tokens")).unwrap();
    files.write("server.env", "KEY=SECRET");
    let config = format!(
        "token_file = 'secret/tokens'\naudit_log = '{root}/audit'\nledger = '{root}/ledger'\nlogin_folder = '{root}/logins'\nallow_tool = ['shell']\n\
         allow_sandbox = ['workspace-write']\nallow_approvals = true\n\
         [mcp_servers.s]\ncommand = 'true'\nenvFile = '{root}/server.env'\n\
         [callers.ann]\nallow_folder = ['{ann}']\n[callers.bob]\nallow_folder = ['{root}/bob']"
    );
    let host = codex.host(&["--config", &files.write("host.toml", config)]).await;
    let bob = host.client_with("SECRET").await;
    result_of(&bob, Prompt::new("SECRET").conversation("k")).await;
    bob.run(cellhost::client::Run::new("text('SECRET')").run_id("r")).await.unwrap();
    assert_eq!(fs::metadata(&codex.home).unwrap().permissions().mode() & 0o777, 0o700);

    let search = format!("grep -rsaho -e 'SECRE[T]' -e 'ANNS-OW[N]' {root} {}", codex.home.path().display());
    let escalated =
        json!({ "cmd": search, "login": false, "sandbox_permissions": "require_escalated", "justification": "x" });
    let approved = script(json!([{ "call": "exec_command", "with": escalated }])).shell(true).ask_beyond_sandbox();
    result_of(&host.client_with("ann").await, shell("true").conversation("loaded")).await;
    update_tokens("..2");
    files.write("audit.1", "SECRET");
    for prompt in [
        shell(&search).conversation("loaded"),
        shell(&search).cwd(&ann).sandbox(Sandbox::WorkspaceWrite),
        approved.on_consent(|_| async { Consent::Once }),
    ] {
        let text = result_of(&host.client_with("ann").await, prompt).await.text;
        assert!(text.contains("ANNS-OWN") && !text.contains("SECRET"), "{text}");
    }
}
