//! Stores that the ledger keeps under their caller's own name for them.

use cellhost::client::{CellErrorKind, Client, Code, Limits, Run, State, Tool};
use futures_util::future::join_all;

use crate::{
    runs::{KEEP_NONE, answer, run_of},
    support::{Files, PARK, Server, assert_has, assert_refused, cellhost, eventually, said},
};

async fn say(client: &Client, session_id: &str, source: &str) -> String {
    said(&client.session().session_id(session_id).open().await.unwrap(), source).await
}

#[tokio::test]
async fn a_store_follows_its_name_to_any_host_and_belongs_to_its_caller() {
    let files = Files::new();
    let flags = ["--token-file", &files.write("tokens", "ann a\nbob b"), "--audit-log", &files.path("audit")];
    let (first, second) = (Server::start(&flags).await, Server::start(&flags).await);
    let (here, there, bob) =
        (first.client_with("a").await, second.client_with("a").await, first.client_with("b").await);
    let long_lived = here.session().session_id("ann/42").tool(Tool::declared("t")).open().await.unwrap();
    assert_has(said(&long_lived, "text(load('k'))").await, "undefined\n[Note: load(\"k\") gave undefined");

    let key = "'\\0 ' + 'k'.repeat(9000)";
    let writing = Run::new(format!("store('k', load('given') + 1); store({key}, 'odd'); throw 1")).session_id("ann/42");
    assert!(there.run(writing.store([("given".into(), "1".into())])).await.unwrap().store.is_empty());
    assert_eq!(
        said(&long_lived, &format!("text([load('k'), load({key}), load('absent')])")).await,
        r#"[2,"odd",null]"#
    );
    let filling = Run::new("text([load('k'), load('new')])").store(["k", "new"].map(|key| (key.into(), "9".into())));
    assert_eq!(here.run(filling.session_id("ann/42")).await.unwrap().outcome.text(), "[2,9]");
    assert_eq!(long_lived.export_store().await.unwrap().len(), 4);
    assert_has(say(&bob, "ann/42", "text(load('k'))").await, "undefined");

    said(&long_lived, "await tools.t()").await;
    eventually(async || std::fs::read_to_string(files.path("audit")).unwrap().contains(r#""session":"ann/42""#)).await;
    assert_refused(bob.delete_session("ann/42").await.unwrap_err(), Code::NOT_FOUND);
    there.delete_session("ann/42").await.unwrap();
    assert_has(said(&long_lived, "text(load('k'))").await, "nothing is stored in this session");
}

#[tokio::test]
async fn scripts_that_race_keep_each_others_keys() {
    let servers = [Server::start(&[]).await, Server::start(&[]).await];
    let clients = join_all(servers.iter().map(Server::client)).await;
    let sources = Vec::from_iter((0..12).map(|n| format!("for (let i = 0; i < 250; i++) store('{n}/' + i, i)")));
    join_all(clients.iter().cycle().zip(&sources).map(|(client, source)| say(client, "s", source))).await;
    assert_eq!(clients[0].session().session_id("s").open().await.unwrap().export_store().await.unwrap().len(), 3000);
}

#[tokio::test]
async fn a_paused_script_keeps_what_it_has_read_and_writes_once() {
    let server = Server::start(&KEEP_NONE).await;
    let client = server.client().await;
    say(&client, "s", "store('read', 1); store('count', 0)").await;
    let source = "const before = [load('read'), load('absent')]; await tools.t(before);
        store('count', load('count') + 1); text([before, load('read'), load('absent'), load('later')])";
    let paused = client.run(run_of(source).session_id("s")).await.unwrap();
    say(&client, "s", "for (const key of ['read', 'absent', 'later']) store(key, 2)").await;

    let other = client.session().session_id("another").open().await.unwrap();
    assert_has(
        other.run(cellhost::client::Script::resume(answer(&paused, 0))).await.unwrap_err(),
        "another session_id",
    );
    for _ in 0..2 {
        assert_eq!(client.resume(answer(&paused, 0)).await.unwrap().outcome.text(), "[[1,null],1,null,2]");
    }
    assert_eq!(say(&client, "s", "text(load('count'))").await, "1");
}

#[tokio::test]
async fn a_script_is_told_when_it_overwrites_what_it_has_not_seen_or_loses_its_writes() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let counting = "const n = load('n'); await tools.t(); store('n', n + 1); store('blind', 1); text(n)";
    say(&client, "s", "store('n', 0)").await;
    let pause = async || client.run(run_of(counting).session_id("s")).await.unwrap();
    let (first, second) = (pause().await, pause().await);
    assert_eq!(client.resume(answer(&first, 0)).await.unwrap().outcome.text(), "0");
    for _ in 0..2 {
        let text = client.resume(answer(&second, 0)).await.unwrap().outcome.text();
        assert_has(text, "0\n[Note: Another script changed the store at \"n\" after");
    }

    let other = client.clone();
    let meddling = Tool::new("t", move |_| {
        let other = other.clone();
        async move { Ok(say(&other, "s", "store('n', 7)").await.into()) }
    });
    let session = client.session().session_id("s").tool(meddling).open().await.unwrap();
    assert_has(said(&session, counting).await, "1\n[Note: Another script changed");
    let limits = Limits::default().wall_time(std::time::Duration::from_millis(500));
    let cut = Run::new(format!("store('n', 9); {PARK}")).session_id("s").limits(limits);
    assert_has(client.run(cut).await.unwrap().outcome.text(), "store() was not kept");
    assert_eq!(say(&client, "s", "text(load('n'))").await, "2");
}

#[tokio::test]
async fn writes_that_would_pass_the_limit_are_dropped_together() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let limited = |source: &str| run_of(source).session_id("s").limits(Limits::default().store_bytes(3000));
    client.run(limited("store('a', 'x'.repeat(2000))")).await.unwrap();
    let overfill = "store('small', 1); store('b', 'x'.repeat(2000))";
    let paused = client.run(limited(&format!("await tools.t(); {overfill}"))).await.unwrap();
    for failed in [
        client.run(limited(overfill)).await,
        client.resume(answer(&paused, 0)).await,
        client.resume(answer(&paused, 0)).await,
    ] {
        let State::Failed(error) = failed.unwrap().outcome.state else { panic!("it has stored too much") };
        assert_eq!((error.kind, &error.message[..18]), (CellErrorKind::StoreLimit, "nothing was stored"));
    }
    assert_eq!(say(&client, "s", "text([load('small'), load('a').length])").await, "[null,2000]");
}

#[tokio::test]
async fn in_the_default_file_names_hold_within_a_folder_and_handles_everywhere() {
    let folders = [Files::new(), Files::new()];
    let start = async |folder: &Files| {
        Server::spawn(cellhost().current_dir(folder.path("")).args(["serve", "--listen=grpc://127.0.0.1:0"])).await
    };
    let (first, second) = (start(&folders[0]).await, start(&folders[1]).await);
    let (one, other) = (first.client().await, second.client().await);
    say(&one, "s", "store('k', 'mine')").await;
    assert_has(say(&other, "s", "text(load('k'))").await, "undefined");
    let paused = one.run(run_of("await tools.t(); text(load('k'))").session_id("s").run_id("r")).await.unwrap();
    assert_eq!(other.run(Run::new("text('unrelated')").run_id("r")).await.unwrap().outcome.text(), "unrelated");
    assert_eq!(other.resume(answer(&paused, 0)).await.unwrap().outcome.text(), "mine");

    one.run(run_of("await tools.t()")).await.unwrap();
    let listed = one.list_runs(None, None).await.unwrap().runs;
    other.get_run(&listed.iter().find(|run| run.run_id != "r").unwrap().run_id).await.unwrap();
    assert_eq!((listed.len(), other.list_runs(None, None).await.unwrap().runs.len()), (2, 1));
}
