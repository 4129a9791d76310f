//! For generated scripts, a replay at every pause goes on exactly as the live process does.

use std::{cell::Cell, collections::HashSet};

use cellhost::client::{Client, Progress, State};
use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use serde_json::json;
use sqlx::{AssertSqlSafe, Executor, SqlitePool};

use crate::{
    runs::{KEEP_NONE, calls, resume, run_of},
    support::{Files, Server, assert_has, cellhost, default_ledger, finish, http_get},
};

/// `note` prints all that the script has learned so far, and `call` sends it. A reading of the clock is `@…@`.
const PRELUDE: &str = "const seen = [], note = value => { seen.push(value); text(seen.join()) };
    const call = () => tools.t(seen.join()), after = ms => new Promise(resolve => setTimeout(() => resolve('timer'), ms));";

fn script() -> impl Strategy<Value = String> {
    // A timer is due at once or never, since the two resumes that are compared come at different times.
    let promise = prop_oneof![4 => Just("call()".to_owned()), 2 => Just("after(0)".into()), 1 => Just("1".into())];
    let promise = promise.prop_recursive(2, 6, 3, |inner| {
        (prop::sample::select(&["race", "all", "any", "allSettled"]), prop::collection::vec(inner, 1..4)).prop_map(
            |(how, all)| {
                format!(
                    "Promise.{how}([{}{}]).then(JSON.stringify)",
                    all.join(","),
                    if how == "race" { ", after(1e9)" } else { "" }
                )
            },
        )
    });
    let plain = [
        "note(Math.random())",
        "note(crypto.randomUUID() + crypto.getRandomValues(new Uint8Array(3)))",
        "note(`@${Date.now()}@`)",
        "note(`@${performance.now()}@`)",
        "{ let reads = 0; for (const from = Date.now(); Date.now() < from + 2; ) reads++; note(`@${reads}@`) }",
        "store('k', seen.length + (load('k') ?? 0)); note(load('k'))",
        "note(searchTools('t').length)",
    ];
    let statement = prop_oneof![
        8 => prop::sample::select(plain.to_vec()).prop_map(String::from),
        8 => promise.clone().prop_map(|promise| format!("note(await Promise.resolve({promise}).catch(error => error.message))")),
        4 => promise.prop_map(|promise| format!("Promise.resolve({promise}).then(note, error => note(error.name))")),
        1 => Just("await call()".into()),
    ];
    prop::collection::vec(statement, 4..14).prop_map(|statements| format!("{PRELUDE}\n{};", statements.join(";\n")))
}

/// All that a caller sees of a step.
fn visible(progress: &Progress) -> String {
    let calls: Vec<_> = calls(progress).iter().map(|call| &call.input_json).collect();
    let error = if let State::Failed(error) = &progress.outcome.state { &error.message } else { "" };
    format!("{:?}", (&progress.outcome.content, calls, error, &progress.store, progress.outcome.usage.tool_calls))
}

/// Hides the readings that were made after the pause. Those before it must be the same.
fn masked(progress: &Progress, known: usize) -> Vec<String> {
    let mask = |list: &str| {
        let hidden = |index: usize| index % 2 == 1 && index / 2 >= known;
        list.split('@')
            .enumerate()
            .map(|(index, piece)| if hidden(index) { "?" } else { piece })
            .collect::<Vec<_>>()
            .join("@")
    };
    visible(progress).split(['(', ')']).map(mask).collect()
}

struct Ledgers {
    pool: SqlitePool,
    copy: String,
}

impl Ledgers {
    async fn copy_runs(&self) {
        let sql = format!(
            "ATTACH '{}' AS copy; BEGIN IMMEDIATE; DELETE FROM copy.cellhost_runs;
             INSERT INTO copy.cellhost_runs SELECT * FROM main.cellhost_runs WHERE state = 'pending';
             INSERT INTO copy.cellhost_steps SELECT * FROM main.cellhost_steps WHERE run IN (SELECT id FROM copy.cellhost_runs);
             COMMIT; DETACH copy",
            self.copy
        );
        self.pool.execute(AssertSqlSafe(sql)).await.unwrap();
    }
}

/// Returns the number of pauses.
async fn compare(
    ledgers: &Ledgers,
    [live, cold]: [&Client; 2],
    source: &str,
    choices: &[u8],
) -> Result<usize, TestCaseError> {
    let (mut progress, mut choices) = (live.run(run_of(source)).await.unwrap(), choices.iter());
    let (mut pauses, mut readings, mut answered) = (0, 0, HashSet::new());
    while progress.continuation.is_some() {
        readings = progress.outcome.text().lines().last().map_or(readings, |line| line.matches('@').count() / 2);
        let (mut request, mut open) = (resume(&progress), calls(&progress).to_vec());
        prop_assert!(open.iter().all(|call| !answered.contains(&call.invocation_id)));
        if choices.next().is_some_and(|&choice| choice < 2) {
            open.reverse();
        }
        for call in open {
            request = match choices.next() {
                Some(0 | 1) => continue,
                Some(2) => request.error(&call.invocation_id, "failed"),
                _ => request.output(&call.invocation_id, &json!(answered.len())),
            };
            answered.insert(call.invocation_id);
        }
        // The other host gets a copy of the run, since one run goes on only once.
        ledgers.copy_runs().await;
        let replayed = cold.resume(request.clone()).await.unwrap();
        progress = live.resume(request).await.unwrap();
        prop_assert_eq!(masked(&replayed, readings), masked(&progress, readings));
        for (left, right) in calls(&replayed).iter().zip(calls(&progress)) {
            prop_assert_eq!(left.input_json == right.input_json, left.invocation_id == right.invocation_id);
        }
        pauses += 1;
    }
    prop_assert!(
        !matches!(progress.outcome.state, State::Failed(error) if !error.message.starts_with("ToolError: failed"))
    );
    Ok(pauses)
}

#[test]
fn a_replay_goes_on_as_the_live_process_does() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let files = Files::new();
    let ((live, mut log), cold, ledgers) = runtime.block_on(async {
        // This makes the default ledger. Its copy then takes the same handles.
        finish(cellhost().arg("doctor"), "").await;
        let (pool, copy) = (SqlitePool::connect(&default_ledger()).await.unwrap(), files.path("copy"));
        sqlx::query("VACUUM INTO $1").bind(&copy).execute(&pool).await.unwrap();
        let cold = Server::start(&[&KEEP_NONE[..], &["--ledger", &copy]].concat()).await;
        (Server::start_logged(&["--metrics-listen=127.0.0.1:0"]).await, cold, Ledgers { pool, copy })
    });
    let (live, cold, pauses) = (runtime.block_on(live.client()), runtime.block_on(cold.client()), Cell::new(0));
    let config =
        ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() };
    let cases = (script(), prop::collection::vec(0..5_u8, 0..30));
    let check = |(source, choices): (String, Vec<u8>)| {
        runtime
            .block_on(compare(&ledgers, [&live, &cold], &source, &choices))
            .map(|count| pauses.set(pauses.get() + count))
    };
    TestRunner::new(config).run(&cases, check).unwrap();

    assert!(pauses.get() > 100);
    let metrics = runtime.block_on(async { http_get(&log.url_of("metrics").await, "/metrics").await });
    assert_has(metrics, &format!("cellhost_resumes_total{{process=\"kept\"}} {}\n", pauses.get()));
    runtime.block_on(ledgers.pool.close());
}
