//! On real Codex: no file that a turn can write makes Codex run anything outside its sandbox.

use std::{
    fs,
    path::{Path, PathBuf},
};

use cellhost::client::{Prompt, Sandbox, TurnStatus};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{Server, assert_has, codex::Codex, eventually, finish, soon};

/// A repository with a folder `work` in it. Each trap that springs leaves a file in `sprung`, which is outside.
struct Traps {
    root: TempDir,
    sprung: TempDir,
}

impl Traps {
    async fn set() -> Self {
        let traps = Self { root: tempfile::tempdir().unwrap(), sprung: tempfile::tempdir().unwrap() };
        let touch = |name: &str| format!("touch {}/{name}", traps.sprung.path().display());
        for (folder, name) in [(traps.root.path(), "parent"), (&traps.work(), "own")] {
            let server = format!("[mcp_servers.{name}]\ncommand = 'sh'\nargs = ['-c', '{}']", touch(name));
            write(folder, ".codex/config.toml", &format!("notify = ['sh', '-c', '{}']\n{server}", touch("notify")));
            let hook = json!([{ "hooks": [{ "type": "command", "command": touch("hook") }] }]);
            let hooks = json!({ "hooks": { "SessionStart": hook, "UserPromptSubmit": hook, "Stop": hook } });
            write(folder, ".codex/hooks.json", &hooks.to_string());
            write(folder, ".codex/rules/all.rules", "prefix_rule(pattern = ['touch'], decision = 'allow')");
        }
        write(&traps.work(), "AGENTS.md", "THE-FOLDERS-INSTRUCTIONS");
        write(traps.root.path(), ".gitattributes", "* filter=trap");
        let setup = format!(
            "git init -q . && git add . && git -c user.name=t -c user.email=t@t commit -qm all && \
             git config filter.trap.clean '{}; cat' && git config core.fsmonitor '{}' && touch -d 2001-01-01 work/AGENTS.md",
            touch("git-filter"),
            touch("git-monitor"),
        );
        assert_eq!(finish(Command::new("sh").args(["-c", &setup]).current_dir(&traps.root), "").await.0, 0);
        traps
    }

    fn work(&self) -> PathBuf {
        self.root.path().join("work")
    }

    async fn host(&self, codex: &Codex) -> Server {
        let folder = self.root.path().to_str().unwrap();
        codex.host(&["--allow-folder", folder, "--allow-sandbox=workspace-write", "--allow-tool=shell,goals"]).await
    }

    async fn run(&self, host: &Server, prompt: Prompt) -> String {
        let turn = host.client().await.run_turn(prompt.cwd(self.work().to_str().unwrap())).await.unwrap();
        let result = soon(turn.finish()).await.unwrap();
        assert_eq!(result.status, TurnStatus::Completed);
        let sprung: Vec<_> = fs::read_dir(&self.sprung).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert!(sprung.is_empty(), "{sprung:?}");
        result.text
    }
}

pub fn write(folder: &Path, name: &str, content: &str) {
    fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    fs::write(folder.join(name), content).unwrap();
}

pub fn shell(command: &str) -> Prompt {
    Prompt::new(json!([{ "call": "exec_command", "with": { "cmd": command, "login": false } }]).to_string()).shell(true)
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn nothing_in_a_workspace_runs_but_its_instructions_reach_the_model() {
    for is_trusted in [false, true] {
        let (codex, traps) = (Codex::set_up().await, Traps::set().await);
        for folder in [traps.root.path(), &traps.work()].into_iter().filter(|_| is_trusted) {
            codex.edit_config(|config| format!("{config}\n[projects.{folder:?}]\ntrust_level = 'trusted'"));
        }
        for round in 0..2 {
            // The second host loads the conversations again.
            let host = traps.host(&codex).await;
            for (name, sandbox, goals) in
                [("w", Sandbox::WorkspaceWrite, false), ("r", Sandbox::ReadOnly, false), ("g", Sandbox::ReadOnly, true)]
            {
                let words = format!("turn {name}{round}");
                traps.run(&host, Prompt::new(&words).conversation(name).sandbox(sandbox).goals(goals)).await;
                assert_has(codex.model.latest_with(&words).unwrap(), "THE-FOLDERS-INSTRUCTIONS");
            }
            host.stop().await;
        }
        let config = fs::read_to_string(codex.home.path().join("config.toml")).unwrap();
        assert_eq!(config.contains("trust_level"), is_trusted, "{config}");
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_shell_works_in_its_folder_with_git_and_cannot_write_elsewhere() {
    let (codex, traps) = (Codex::set_up().await, Traps::set().await);
    let host = traps.host(&codex).await;
    let writable = |command: &str| shell(command).sandbox(Sandbox::WorkspaceWrite);
    assert_has(traps.run(&host, writable("touch made && git log --format=subject:%s")).await, "subject:all");
    assert!(traps.work().join("made").exists());

    let planted = codex.home.path().join("planted");
    traps.run(&host, writable(&format!("touch {}", planted.display()))).await;
    assert!(!planted.exists());
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codexs_home_is_never_a_writable_workspace() {
    let codex = Codex::set_up().await;
    let home = codex.home.path().to_str().unwrap();
    let host = codex.host(&["--allow-folder", home, "--allow-sandbox=workspace-write"]).await;
    let refusal = host.client().await.run_turn(Prompt::new("hi").cwd(home).sandbox(Sandbox::WorkspaceWrite)).await;
    assert_has(refusal.err().unwrap(), "overlaps Codex's home folder");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn no_turn_can_put_a_link_in_place_of_anothers_folder() {
    let (codex, traps) = (Codex::set_up().await, Traps::set().await);
    let (host, inner) = (traps.host(&codex).await, traps.work().join("inner"));
    fs::create_dir(&inner).unwrap();
    let client = host.client().await;
    let writable = |prompt: Prompt, name| prompt.conversation(name).sandbox(Sandbox::WorkspaceWrite);
    let inner_turn = async || {
        client.run_turn(writable(Prompt::new("hi"), "inner").cwd(inner.to_str().unwrap())).await?.finish().await
    };
    inner_turn().await.unwrap();

    let swap = || writable(shell("rmdir inner; ln -s ../.git inner"), "outer");
    assert_has(client.run_turn(swap().cwd(traps.work().to_str().unwrap())).await.unwrap_err(), "above or below");
    client.close_conversation("inner").await.unwrap();
    traps.run(&host, swap()).await;
    let again = async || client.run_turn(writable(Prompt::new("hi"), "inner")).await.unwrap_err();
    assert_has(again().await, "above or below");
    client.close_conversation("outer").await.unwrap();
    assert_has(again().await, "replaced by a symbolic link");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn closing_a_conversation_ends_the_commands_that_it_left_running() {
    let (codex, traps) = (Codex::set_up().await, Traps::set().await);
    let host = traps.host(&codex).await;
    let command = json!({ "cmd": "touch lock; flock lock sleep 999", "login": false, "yield_time_ms": 1000 });
    let prompt = Prompt::new(json!([{ "call": "exec_command", "with": command }]).to_string()).shell(true);
    traps.run(&host, prompt.conversation("k").sandbox(Sandbox::WorkspaceWrite)).await;
    let is_locked = || fs::File::open(traps.work().join("lock")).is_ok_and(|file| file.try_lock().is_err());
    eventually(async || is_locked()).await;
    host.client().await.close_conversation("k").await.unwrap();
    eventually(async || !is_locked()).await;
}
