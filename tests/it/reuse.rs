//! A process that has run other cells acts like a new one.

use std::time::Duration;

use cellhost::client::{Session, State};
use rand::{Rng, SeedableRng, rngs::ChaCha20Rng};
use tokio::time::timeout;

use crate::support::{Server, Stream, eventually, soon, try_outcome, v1};

/// Each leaves something behind, or looks for what another has left.
const SCRIPTS: &[&str] = &[
    "queueMicrotask(() => { throw Error('x') }); await 0; await 0",
    "for (let i = 0; i < 50; i++) queueMicrotask(() => { throw { i } }); await 0",
    "setTimeout(() => { queueMicrotask(() => { throw 1 }); throw Error('timer') }); await new Promise(() => {})",
    "Promise.reject(Error('unhandled')); await 0; text('on')",
    "setInterval(() => {}, 1); text(setTimeout(() => {}, 1e6))",
    "tools.echo(1); tools.fail('late'); text(await tools.echo([2]))",
    "try { await tools.fail('no') } catch (error) { text(error.stack) }",
    "text([typeof leak, [].leak, Object.keys(globalThis).length]); globalThis.leak = Array.prototype.leak = 1",
    "for (const name of ['text', 'store', 'tools', 'JSON', 'Promise']) delete globalThis[name]",
    "text(Error.stackTraceLimit); Error.stackTraceLimit = 0; Error.prepareStackTrace = () => 'mine'; null.x",
    "text(RegExp.$1); /(a+)/.test('baa'); text(RegExp.$1)",
    "const decoder = new TextDecoder(); text(decoder.decode(new Uint8Array([65, 0xe2, 0x82]), { stream: true }))",
    "text(['b', 'A', 'a10', 'a9'].sort(new Intl.Collator('en', { numeric: true }).compare))",
    "text(['z', 'ä', 'a10', 'a9'].sort((a, b) => a.localeCompare(b, 'sv')))",
    "text(new Date(0).toLocaleString('de-DE', { timeZone: 'Asia/Tokyo' }) + (1e6).toLocaleString())",
    "console.group('g'); console.count(); console.log(new Map([[Symbol.for('s'), new URL('http://a/b')]]))",
    "(function f() { f() })()",
    "const n: number = 1; return n",
    "const = 1",
    "await import('fs')",
    "text(ALL_TOOLS.length); ALL_TOOLS.length = 0; text(describeTool('echo'))",
    "new FinalizationRegistry(() => text('late')).register({}, 1); text(new WeakRef({}).deref() === null)",
    "const all = (async function* () { try { yield 1 } finally { text('closed') } })(); text(await all.next())",
];

async fn result(session: &Session, source: &str) -> (State, String) {
    let outcome = try_outcome(session, source).await.unwrap();
    (outcome.state.clone(), outcome.text())
}

#[tokio::test]
async fn a_failed_microtask_leaves_nothing_behind() {
    let server = Server::start(&[]).await;
    let (session, expected) = (server.session().await, result(&server.session().await, SCRIPTS[0]).await);
    for run in 0..200 {
        assert_eq!(result(&session, SCRIPTS[0]).await, expected, "run {run}");
    }
}

#[tokio::test]
async fn any_script_gives_the_same_result_after_any_others() {
    let server = Server::start(&[]).await;
    let mut fresh = Vec::new();
    for source in SCRIPTS {
        fresh.push(result(&server.session().await, source).await);
    }
    let (session, mut random) = (server.session().await, ChaCha20Rng::seed_from_u64(7));
    for run in 0..600 {
        let index = random.next_u32() as usize % SCRIPTS.len();
        assert_eq!(result(&session, SCRIPTS[index]).await, fresh[index], "run {run}: {}", SCRIPTS[index]);
    }
}

#[tokio::test]
async fn a_dozing_cell_wakes_with_its_heap_whole() {
    let server = Server::start(&[]).await;
    let mut stream = Stream::open(&server).await;
    let source = "const kept = new Map(Array.from({ length: 50 }, (_, i) => [i, `value ${i}`])); let sum = 0;
        Array.prototype.mine = 7;
        while (sum < 6) {
            // This garbage leaves pages that only dozing gives back.
            for (let i = 0; i < 2; i++) Array.from({ length: 100 }, () => new Uint8Array(1000));
            sum += await tools.t();
        }
        text([sum, kept.get(49), [].mine])";
    stream.execute(source, v1::ExecuteRequest::default()).await;
    let kibibytes = |pid| server.status_of(pid, "RssAnon").trim_end_matches(" kB").parse::<usize>().unwrap_or(0);
    let mut answer_once_dozing = async |answer| loop {
        let call = stream.call().await;
        let awake: Vec<_> = server.cells().into_iter().map(|pid| (pid, kibibytes(pid))).collect();
        let shrinks = eventually(async || awake.iter().any(|&(pid, before)| kibibytes(pid) + 100 < before));
        if timeout(Duration::from_secs(2), shrinks).await.is_ok() {
            return stream.answer(&call, answer).await;
        }
        // On a busy machine the cell may have dozed before it was first measured, so it gets another round.
        stream.answer(&call, "0").await;
    };
    for answer in ["1", "2", "3"] {
        soon(answer_once_dozing(answer)).await;
    }
    assert_eq!(stream.outcome().await.summary(), r#"COMPLETED [6,"value 49",7]"#);
}
