//! A load driver for both wires.
//!
//! `cargo bench --bench load -- [PART]...` runs the named `PARTS`, or all. If `REFERENCE` names
//! `codex-code-mode-host`, the first four measure that as well.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark fails by panicking")]

mod compare;
mod data;
mod meter;
mod pauses;
#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod wires;

use std::{
    env,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use support::{PARK, Server, median, v1::CellState};
use tokio::process::Command;
use tonic::transport::Channel;
use wires::{Session, Wire};

/// Long enough for a host to reap its processes and give back its memory.
const REST: Duration = Duration::from_secs(3);

const PARTS: [&str; 11] =
    ["compare", "jobs", "latency", "throughput", "scale", "growth", "resumes", "steps", "named", "paused", "soak"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let named: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for part in PARTS {
        if !named.is_empty() && !named.iter().any(|name| name == part) {
            continue;
        }
        println!("## {part}");
        match part {
            "compare" => compare::all().await,
            "jobs" => compare::jobs().await,
            "latency" => latency().await,
            "throughput" => throughput().await,
            "scale" => scale().await,
            "growth" => growth().await,
            "resumes" => pauses::resumes().await,
            "steps" => pauses::steps().await,
            "named" => pauses::named_session().await,
            "paused" => pauses::paused().await,
            _ => soak().await,
        }
    }
}

async fn contenders() -> Vec<(&'static str, Server, Wire)> {
    let mut all = vec![
        ("cellhost, Session", Server::start(&[]).await, Wire::Session),
        ("cellhost, Codex's wire", Server::start(&[]).await, Wire::Codex),
    ];
    all.extend(reference().await.map(|server| ("reference", server, Wire::Codex)));
    all
}

async fn reference() -> Option<Server> {
    let mut command = Command::new(env::var_os("REFERENCE")?);
    Some(Server::spawn(command.args(["--listen", "grpc://127.0.0.1:0"]).kill_on_drop(true)).await)
}

/// No two cells have the same source, and each result is checked.
async fn trivial(session: &mut Session) -> Duration {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let (serial, began) = (SERIAL.fetch_add(1, Ordering::Relaxed), Instant::now());
    assert_eq!(session.run(format!("text({serial} + 1)")).await, (serial + 1).to_string());
    began.elapsed()
}

/// The median of a trivial cell in one session, and of one that is the first of its session.
async fn medians(wire: Wire, channel: &Channel) -> [f64; 2] {
    let (mut session, mut again, mut first) = (Session::open(wire, channel.clone()).await, Vec::new(), Vec::new());
    for _ in 0..1000 {
        again.push(trivial(&mut session).await);
    }
    for _ in 0..500 {
        first.push(trivial(&mut Session::open(wire, channel.clone()).await).await);
    }
    [again, first].map(median)
}

async fn latency() {
    for (name, server, wire) in contenders().await {
        let [again, first] = medians(wire, &server.channel().await).await;
        println!("{name}: {again:.3} ms; as a session's first cell {first:.3} ms");
    }
}

async fn throughput() {
    const PERIOD: Duration = Duration::from_secs(3);
    for (name, server, wire) in contenders().await {
        let channel = server.channel().await;
        for count in [1, 16, 256] {
            let sessions = join_all((0..count).map(|_| Session::open(wire, channel.clone()))).await;
            let (before, began) = (meter::cpu_millis(&server), Instant::now());
            let cells = sessions.into_iter().map(async |mut session| {
                let mut cells = 0;
                while began.elapsed() < PERIOD {
                    trivial(&mut session).await;
                    cells += 1;
                }
                cells
            });
            let total: u32 = join_all(cells).await.into_iter().sum();
            let rate = f64::from(total) / began.elapsed().as_secs_f64();
            tokio::time::sleep(REST).await;
            let cpu = (meter::cpu_millis(&server) - before) / f64::from(total);
            println!("{name}, {count} sessions: {rate:.0} cells/s, {cpu:.3} ms of CPU each");
        }
    }
}

async fn scale() {
    let server = Server::start(&[]).await;
    let probe = server.channel().await;
    let report = async |state: &str| {
        tokio::time::sleep(REST).await;
        let [again, first] = medians(Wire::Session, &probe).await;
        println!("{state}: a cell takes {again:.3} ms, a session's first {first:.3} ms; {}", meter::holdings(&server));
    };
    report("empty").await;
    let mut held = Vec::new();
    for batch in 0..60 {
        let channel = server.channel().await;
        for _ in 0..1000 {
            let mut session = Session::open(Wire::Session, channel.clone()).await;
            if batch < 10 {
                assert_eq!(session.run(format!("text('parked'); yield_control(); {PARK}")).await, "parked");
            }
            held.push(session);
        }
    }
    report("10,000 parked cells and 50,000 idle sessions").await;
}

async fn growth() {
    type Case = fn(usize) -> (String, String);
    let cases: [(&str, usize, Case); 5] = [
        ("top-level constants", 3000, |count| {
            ((0..count).map(|n| format!("const c{n} = {n};\n")).chain(["text('done')".into()]).collect(), "0".into())
        }),
        ("source bytes", 1_000_000, |size| {
            (format!("let n = 0; {} text('done')", "n += 1234;".repeat(size / 10)), "0".into())
        }),
        ("result bytes", 3_000_000, |size| {
            ("await tools.t(); text('done')".into(), format!("[{}0]", r#"{"k":"abcdefghijk"},"#.repeat(size / 20)))
        }),
        ("output bytes", 2_000_000, |size| {
            (format!("for (let i = 0; i < {size} / 100; i++) text('x'.repeat(100)); text('done')"), "0".into())
        }),
        ("calls", 1000, |count| {
            (format!("for (let i = 0; i < {count}; i++) await tools.t(i); text('done')"), "0".into())
        }),
    ];
    for (name, base, case) in cases {
        let mut figures = Vec::new();
        for size in [base, 10 * base] {
            let server = Server::start(&[]).await;
            let mut session = Session::open(Wire::Session, server.channel().await).await;
            tokio::time::sleep(REST).await;
            meter::reset_peak(&server);
            let (before, mut times, mut cell_peak) = (meter::server_peak(&server), Vec::new(), 0);
            for _ in 0..5 {
                let ((source, result), began) = (case(size), Instant::now());
                let (outcome, text) = session.run_with_tool(source, &result).await;
                times.push(began.elapsed());
                assert_eq!(text, "done", "{:?}", outcome.error);
                cell_peak = cell_peak.max(outcome.usage.unwrap().peak_memory_bytes);
            }
            figures.push([median(times), meter::server_peak(&server) - before + cell_peak as f64 / f64::from(1 << 20)]);
        }
        let ([time, memory], [more_time, more_memory]) = (figures[0], figures[1]);
        println!(
            "{name}, {base} to ten times that: {time:.0} ms x{:.1}, {memory:.1} MiB x{:.1}",
            more_time / time,
            more_memory / memory
        );
    }
}

async fn soak() {
    const WORKERS: usize = 8;
    const CELLS_PER_SESSION: usize = 100;
    let cells = env::var("SOAK_CELLS").map_or(1_000_000, |cells| cells.parse().unwrap());
    let server = Server::start(&["--max-cell-memory", "16MiB"]).await;
    let channel = server.channel().await;
    let session = async || {
        let mut session = Session::open(Wire::Session, channel.clone()).await;
        for serial in 1..=CELLS_PER_SESSION {
            let (source, expected) = match serial % 100 {
                // The last is abandoned with its session.
                0 | 50 => ("yield_control(); await new Promise(() => {})", CellState::Yielded),
                25 => ("new ArrayBuffer(1 << 25)", CellState::Failed),
                75 => ("exit()", CellState::Completed),
                _ if serial % 10 == 1 => ("throw new Error('no')", CellState::Failed),
                _ if serial % 10 == 2 => {
                    ("store('k', await tools.t([1])); notify('n'); tools.t()", CellState::Completed)
                }
                _ => ("text(1)", CellState::Completed),
            };
            let (outcome, _) = session.run_with_tool(source.into(), "[2]").await;
            assert_eq!(outcome.state(), expected);
            if serial == 50 {
                assert_eq!(session.terminate(outcome.cell_id).await.state(), CellState::Terminated);
            }
        }
    };
    for count in [cells / 100, cells] {
        let began = Instant::now();
        join_all((0..WORKERS).map(async |_| {
            for _ in 0..count / CELLS_PER_SESSION / WORKERS {
                session().await;
            }
        }))
        .await;
        let elapsed = began.elapsed();
        tokio::time::sleep(REST).await;
        println!("after {count} more cells, in {elapsed:.0?}: {}", meter::holdings(&server));
    }
}
