//! Whatever goes wrong in a cell ends that cell, says why, and leaves the rest alone.

use std::{fs, time::Duration};

use cellhost::client::{Cell, CellErrorKind as Kind, Execute, Limits, Observation, State, Tool};
use rustix::process::Signal;

use crate::support::{Server, assert_has, eventually, is_alive, parked, said, soon};

async fn failure(cell: Cell) -> (Kind, String) {
    match soon(cell.finish()).await.unwrap().state {
        State::Failed(error) => (error.kind, error.message),
        other => panic!("{other:?}"),
    }
}

/// Runs each source beside a neighbour in the same session.
async fn check(limits: Limits, runaways: &[(&str, Kind, &str)]) {
    let server = Server::start(&[]).await;
    let never = Tool::new("never", |_| std::future::pending());
    let session = server.client().await.session().limits(limits).tool(never).open().await.unwrap();
    said(&session, "store('k', 'kept')").await;
    let neighbour = parked(&session, "").await;
    for &(source, kind, words) in runaways {
        let spoiling = if kind == Kind::Exception { source.into() } else { format!("store('k', 'spoilt'); {source}") };
        let (found, message) = failure(session.execute(Execute::new(spoiling)).await.unwrap()).await;
        assert_eq!(found, kind, "{source}: {message}");
        assert_has(message, words);
        assert_eq!(said(&session, "text(load('k'))").await, "kept");
    }
    assert_eq!(neighbour.terminate().await.unwrap().state, State::Terminated);
}

#[tokio::test]
async fn endless_work_meets_the_cpu_limit() {
    let endless = [
        "for (;;);",
        "for (;;) await null",
        r"/^(a+)+$/.test('a'.repeat(99) + '!')",
        "new Array(2 ** 32 - 1).indexOf(1)",
    ];
    check(
        Limits::default().cpu_time(Duration::from_millis(40)),
        &endless.map(|source| (source, Kind::CpuLimit, "CPU time limit of 40ms")),
    )
    .await;
}

#[tokio::test]
async fn endless_allocation_meets_the_memory_limit() {
    let growing = [
        "const kept = []; for (;;) try { kept.push(new Array(1e4).fill(0)) } catch {}",
        "const kept = new Map(); for (let i = 0; ; i++) kept.set(i, 'x'.repeat(999) + i)",
        "new Uint8Array(1 << 30)",
        "for (;;) setTimeout(() => {}, 1e6)",
        "for (;;) tools.never()",
    ];
    check(
        Limits::default().memory_bytes(8 << 20),
        &growing.map(|source| (source, Kind::MemoryLimit, "memory limit of 8 MiB")),
    )
    .await;
}

#[tokio::test]
async fn errors_that_a_script_could_catch_name_their_limit() {
    let nested = format!("eval('{}')", "[".repeat(200_000));
    let throwing = [
        ("(function f() { f() })()", Kind::Exception, "Maximum call stack size exceeded\n    at f (exec_main.mjs:1:"),
        (&nested, Kind::Exception, "Maximum call stack size exceeded"),
        ("store('big', 'x'.repeat(1 << 20))", Kind::Exception, "store limit of 1 MiB"),
        ("await tools.never('x'.repeat(12e5))", Kind::Exception, "pending call size limit of 1 MiB"),
        ("await tools.never('x'.repeat(65 << 20))", Kind::Exception, "message size limit"),
    ];
    check(Limits::default().store_bytes(1 << 20).pending_bytes(1 << 20), &throwing).await;
}

#[tokio::test]
async fn cyclic_garbage_is_collected_before_the_limit() {
    let server = Server::start(&["--max-cell-memory", "16MiB"]).await;
    let source = "const kept = 'x'.repeat(12 << 20); for (let i = 0; i < 5e3; i++) { const a = [new Uint8Array(1e4)]; a.push(a) } text('ok')";
    assert_eq!(server.run(source).await.text(), "ok");
}

#[tokio::test]
async fn the_store_can_be_rewritten_when_full_but_never_overfilled() {
    let server = Server::start(&["--max-store-size", "1000B"]).await;
    let (release, gate) = tokio::sync::watch::channel(false);
    let hold = Tool::new("hold", move |_| {
        let mut gate = gate.clone();
        async move { Ok((*gate.wait_for(|open| *open).await?).into()) }
    });
    let session = server.client().await.session().tool(hold).open().await.unwrap();
    let late = session.execute(Execute::new("store('late', 'x'.repeat(600)); await tools.hold()")).await.unwrap();
    said(&session, "for (let i = 0; i < 9; i++) store('k', 'x'.repeat(600 + i))").await;
    release.send(true).unwrap();
    assert_eq!(failure(late).await.0, Kind::StoreLimit);
    assert_eq!(session.export_store().await.unwrap().into_keys().collect::<Vec<_>>(), ["k"]);
}

#[tokio::test]
async fn a_flood_of_output_keeps_both_ends() {
    let server = Server::start(&["--max-output-size", "64KiB"]).await;
    let session = server.session().await;
    for source in [
        "text('FIRST'); for (let i = 0; i < 9999; i++) text('middle'); text('LAST')",
        "text(`FIRST${'m'.repeat(1e6)}LAST`)",
    ] {
        let execute = Execute::new(source).observation(Observation::default().max_output_tokens(u64::MAX));
        let shown = session.execute(execute).await.unwrap().finish().await.unwrap().text();
        assert!(shown.starts_with("FIRST") && shown.ends_with("LAST") && shown.len() < 66_000);
        assert_has(shown, "output limit reached");
    }
}

#[tokio::test]
async fn the_largest_cell_ends_when_the_host_runs_short() {
    let server = Server::start(&["--max-memory", "160MiB"]).await;
    let (modest, greedy) = (server.session().await, server.session().await);
    let bystander = parked(&modest, "globalThis.kept = new Uint8Array(20 << 20).fill(1)").await;
    let growing = Execute::new("const kept = []; for (;;) kept.push(new Uint8Array(1 << 20).fill(1))");
    let (kind, message) = failure(greedy.execute(growing).await.unwrap()).await;
    assert_eq!(kind, Kind::MemoryLimit);
    assert_has(message, "host memory limit of 160 MiB");
    assert_eq!(bystander.terminate().await.unwrap().state, State::Terminated);
}

#[tokio::test]
async fn stores_count_towards_the_hosts_memory() {
    let server = Server::start(&["--max-memory", "64MiB"]).await;
    let (client, mut sessions) = (server.client().await, Vec::new());
    let store = || [("k".to_owned(), format!("\"{}\"", "x".repeat(4 << 20)))];
    let refusal = loop {
        match client.session().store(store()).open().await {
            Ok(session) => sessions.push(session),
            Err(error) => break error,
        }
        assert!(sessions.len() < 40);
    };
    assert_has(refusal, "host memory limit of 64 MiB");
    sessions.clear();
    eventually(async || client.session().open().await.is_ok()).await;
}

#[tokio::test]
async fn a_crashed_process_is_explained_and_dead_spares_are_replaced() {
    let server = Server::start(&[]).await;
    let session = server.session().await;
    let cell = parked(&session, "store('k', 1)").await;
    eventually(async || server.cells().len() == 3).await;
    let processes = server.cells();
    processes.iter().for_each(|&pid| server.signal(pid, Signal::ABORT));
    assert_eq!(failure(cell).await, (Kind::Crashed, "the cell's process crashed: it got signal 6".into()));
    eventually(async || !processes.iter().copied().any(is_alive)).await;
    assert_eq!(said(&session, "text(load('k'))").await, "undefined");
}

#[tokio::test]
async fn cells_outlive_the_zygote_but_not_the_server() {
    let server = Server::start(&[]).await;
    let session = server.session().await;
    let cell = parked(&session, "").await;
    server.signal(server.children("cellhost-zygote")[0], Signal::KILL);
    let mut spinners = Vec::new();
    for _ in 0..4 {
        spinners.push(session.execute(Execute::new("yield_control(); for (;;);")).await.unwrap());
        assert_eq!(spinners.last_mut().unwrap().wait().await.unwrap().state, State::Yielded);
    }
    assert_eq!(cell.terminate().await.unwrap().state, State::Terminated);

    let processes = server.children("");
    server.signal(server.pid, Signal::KILL);
    eventually(async || !processes.iter().copied().any(is_alive)).await;
}

#[tokio::test]
async fn processes_are_confined_and_sessions_leave_none_behind() {
    let server = Server::start(&[]).await;
    let (idle, closing) = (server.session().await, server.session().await);
    let _cells = [parked(&closing, "").await, parked(&closing, "").await];
    eventually(async || server.cells().iter().filter(|&&pid| server.status_of(pid, "Seccomp") == "2").count() == 4)
        .await;
    for pid in server.cells() {
        let folder = format!("/proc/{}", pid.as_raw_nonzero());
        assert_eq!(fs::read_dir(format!("{folder}/fd")).unwrap().count(), 1);
        assert_eq!(server.status_of(pid, "NoNewPrivs"), "1");
        let environment = fs::read_to_string(format!("{folder}/environ")).unwrap();
        assert!(environment.split_terminator('\0').all(|variable| variable.starts_with(['T', 'L'])), "{environment}");
    }
    assert_eq!(said(&idle, "text(1)").await, "1");
    drop(closing);
    eventually(async || server.cells().len() == 2).await;
}

#[tokio::test]
async fn a_cell_that_burns_cpu_gives_way() {
    let server = Server::start(&[]).await;
    let session = server.session().await;
    let _spinner = session.execute(Execute::new("for (;;);")).await.unwrap();
    let policy = |pid: rustix::process::Pid| {
        let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
        stat.split(' ').nth(40).map(str::to_owned)
    };
    eventually(async || server.cells().into_iter().any(|pid| policy(pid) == Some(libc::SCHED_BATCH.to_string()))).await;
}
