//! The patches for the engine must change no result under Codex's rules, and make no job's time grow faster.
//!
//! Each script in `fixtures/engine` generates seeded cases and prints a line for each. It runs once in a cell, and once
//! in the unpatched QuickJS that this test links. `ENGINE_SEED` and `ENGINE_ROUNDS` choose other or more cases.

use std::{env, time::Duration};

use cellhost::client::{Execute, Observation, Outcome, Session, State};
use rquickjs::{CatchResultExt, Context, Runtime};
use rustix::time::{ClockId, clock_gettime};
use tokio::process::Command;

use crate::support::{Server, finish, soon};

/// A script, and how many rounds it makes by default.
type Generator = (&'static str, u32);

const REGEXP: Generator = (include_str!("../fixtures/engine/regexp.js"), 600);
const JSON: Generator = (include_str!("../fixtures/engine/json.js"), 1000);
const COLLECTIONS: Generator = (include_str!("../fixtures/engine/collections.js"), 400);
const PROGRAMS: Generator = (include_str!("../fixtures/engine/programs.js"), 1000);
const RULES: Generator = (include_str!("../fixtures/engine/rules.js"), 1000);
const GROWTH: Generator = (include_str!("../fixtures/engine/growth.js"), 62);

const CODEX_RULES: u32 = 1;
const OWN_RULES: u32 = 2;

fn in_stock_engine(source: &str) -> String {
    let runtime = Runtime::new().unwrap();
    runtime.set_max_stack_size(0);
    Context::full(&runtime).unwrap().with(|ctx| ctx.eval(source).catch(&ctx).unwrap())
}

async fn in_cell(session: &Session, source: &str) -> Outcome {
    let cell = Execute::new(source).observation(Observation::default().max_output_tokens(u64::MAX));
    let outcome = soon(session.execute(cell).await.unwrap().finish()).await.unwrap();
    assert_eq!(outcome.state, State::Completed, "{source:.400}");
    outcome
}

/// An expression whose value is the generator's lines.
fn expression((script, rounds): Generator) -> String {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, rounds) = (setting("ENGINE_SEED", 7), setting("ENGINE_ROUNDS", rounds));
    let dice = include_str!("../fixtures/engine/dice.js");
    let cases = format!("const SEED = {seed}, ROUNDS = {rounds};\n{dice}\n{script}");
    format!("((lines) => {{ const text = (line) => lines.push(line); {cases}; return lines.join('\\n') }})([])")
}

fn assert_same(ours: &[&str], generator: Generator) {
    let (stock, mut previous) = (in_stock_engine(&expression(generator)), "");
    for (ours, stock) in ours.iter().zip(stock.lines()) {
        assert_eq!(*ours, stock, "after {previous}");
        previous = stock;
    }
    assert_eq!(ours.len(), stock.lines().count());
    assert!(ours.len() > 1);
}

async fn compare(generator: Generator, editions: &[u32]) {
    let server = Server::start(&[]).await;
    for edition in editions {
        let session = server.client().await.session().edition(*edition).open().await.unwrap();
        let outcome = in_cell(&session, &format!("text({})", expression(generator))).await;
        let text = outcome.text();
        let lines: Vec<_> = text.lines().collect();
        assert_same(&lines[..lines.len() - outcome.notes.len()], generator);
    }
}

#[tokio::test]
async fn regular_expressions_match_as_in_the_stock_engine() {
    compare(REGEXP, &[CODEX_RULES, OWN_RULES]).await;
}

#[tokio::test]
async fn json_is_read_and_written_as_in_the_stock_engine() {
    compare(JSON, &[CODEX_RULES]).await;
}

#[tokio::test]
async fn arrays_objects_and_strings_behave_as_in_the_stock_engine() {
    compare(COLLECTIONS, &[CODEX_RULES, OWN_RULES]).await;
}

#[tokio::test]
async fn random_functions_run_as_in_the_stock_engine() {
    compare(PROGRAMS, &[CODEX_RULES]).await;
}

#[tokio::test]
#[ignore = "needs the engine that crates/engine/check-patches builds"]
async fn under_the_sanitizer_the_engine_touches_only_its_own_memory_and_breaks_no_assertion() {
    let engine = env::var("SANITIZED_ENGINE").expect("run this with `crates/engine/check-patches sanitizer`");
    let run = async |generator, flags: &[&str]| {
        let (status, lines, report) =
            finish(Command::new(&engine).arg("eval").args(flags), expression(generator)).await;
        assert_eq!(status, 0, "{report}");
        lines
    };
    for generator in [REGEXP, JSON, COLLECTIONS, PROGRAMS] {
        assert_same(&Vec::from_iter(run(generator, &[]).await.lines()), generator);
    }
    for generator in [JSON, PROGRAMS, RULES] {
        assert!(run(generator, &["--own-rules"]).await.lines().count() > 1);
    }
}

/// It compares ratios of CPU time with a wide margin: ten times the size takes a quadratic job a hundred times as long.
#[tokio::test]
#[ignore = "measures time"]
async fn no_job_grows_faster_than_in_the_stock_engine() {
    const SIZES: [u32; 2] = [4000, 40_000];
    /// Below this, the time at the larger size is within what caches and a busy machine explain.
    const NOTICEABLE: Duration = Duration::from_millis(100);
    let thread_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let growth = |[small, large]: [Duration; 2]| large.div_duration_f64(small);

    let server = Server::start(&[]).await;
    let session = server.session().await;
    let jobs = in_stock_engine(&expression(GROWTH));
    assert!(jobs.lines().count() > 1);
    for job in jobs.lines() {
        let sources = SIZES.map(|size| format!("const SIZE = {size}; {job}; ''"));
        let (mut ours, mut stock) = ([Duration::MAX; 2], [Duration::MAX; 2]);
        let is_fine = |ours: [Duration; 2], stock| ours[1] < NOTICEABLE || growth(ours) < 4.0 * growth(stock).max(10.0);
        // The best of a few tries is free of what other tests do to the machine.
        for attempt in 1.. {
            for (place, source) in sources.iter().enumerate() {
                ours[place] = ours[place].min(in_cell(&session, source).await.usage.cpu_time);
                let began = thread_time();
                in_stock_engine(source);
                stock[place] = stock[place].min(thread_time() - began);
            }
            if is_fine(ours, stock) {
                break;
            }
            assert!(attempt < 3, "{ours:?} in a cell, and {stock:?} in the stock engine: {job}");
        }
    }
}

/// A result that the patches for speed change. It also shows that this test links the unpatched engine.
#[tokio::test]
async fn a_read_only_length_holds_however_much_room_the_array_has() {
    let source =
        "(() => { const list = [1, 2, 3]; list.pop(); Object.defineProperty(list, 'length', { writable: false });
        try { list[2] = 4 } catch (error) { return error.name } return list.join() })()";
    assert_eq!(Server::start(&[]).await.run(&format!("text({source})")).await.text(), "TypeError");
    assert_eq!(in_stock_engine(source), "1,2,4");
}
