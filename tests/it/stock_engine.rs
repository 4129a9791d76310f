//! The patches that make the engine faster must change no result.
//!
//! Each script in `fixtures/engine` generates seeded cases and prints a line for each. It runs once in a cell, and once
//! in the unpatched QuickJS that this test links. `ENGINE_SEED` and `ENGINE_ROUNDS` choose other or more cases.

use std::env;

use cellhost::client::{Execute, Observation, State};
use rquickjs::{CatchResultExt, Context, Runtime};

use crate::support::{Server, soon};

fn in_stock_engine(source: &str) -> String {
    let runtime = Runtime::new().unwrap();
    runtime.set_max_stack_size(0);
    Context::full(&runtime).unwrap().with(|ctx| ctx.eval(source).catch(&ctx).unwrap())
}

async fn compare(script: &str, rounds: u32) {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, rounds) = (setting("ENGINE_SEED", 7), setting("ENGINE_ROUNDS", rounds));
    let dice = include_str!("../fixtures/engine/dice.js");
    let cases = format!("const SEED = {seed}, ROUNDS = {rounds};\n{dice}\n{script}");
    let run =
        format!("((lines) => {{ const text = (line) => lines.push(line); {cases}; return lines.join('\\n') }})([])");

    let server = Server::start(&[]).await;
    let session = server.session().await;
    let cell = Execute::new(format!("text({run})")).observation(Observation::default().max_output_tokens(u64::MAX));
    let outcome = soon(session.execute(cell).await.unwrap().finish()).await.unwrap();
    assert_eq!(outcome.state, State::Completed);
    let (ours, stock) = (outcome.text(), in_stock_engine(&run));
    let mut previous = "";
    for (ours, stock) in ours.lines().zip(stock.lines()) {
        assert_eq!(ours, stock, "after {previous}");
        previous = stock;
    }
    assert_eq!(ours.lines().count(), stock.lines().count() + outcome.notes.len());
    assert!(stock.lines().count() >= rounds as usize);
}

#[tokio::test]
async fn regular_expressions_match_as_in_the_stock_engine() {
    compare(include_str!("../fixtures/engine/regexp.js"), 600).await;
}

#[tokio::test]
async fn json_is_read_and_written_as_in_the_stock_engine() {
    compare(include_str!("../fixtures/engine/json.js"), 1000).await;
}

#[tokio::test]
async fn arrays_objects_and_strings_behave_as_in_the_stock_engine() {
    compare(include_str!("../fixtures/engine/collections.js"), 400).await;
}

#[tokio::test]
async fn random_functions_run_as_in_the_stock_engine() {
    compare(include_str!("../fixtures/engine/programs.js"), 1000).await;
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
