//! What the same work costs cellhost and the reference, each driven over Codex's wire.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{
    REST, data, meter, reference,
    support::{PARK, Server, wire},
    wires::{Session, Wire},
};

/// Each workload is repeated for this long, so that the kernel's coarse count of reaped processes is fine enough.
const PERIOD: Duration = Duration::from_secs(3);
const PARKED_CELLS: usize = 500;
const IDLE_SESSIONS: usize = 5000;

struct Workload {
    name: &'static str,
    source: &'static str,
    expected: &'static str,
    tools: usize,
    /// What each tool call returns.
    result: fn() -> Value,
    needs_new_session: bool,
}

const PLAIN: Workload = Workload {
    name: "",
    source: "text(6 * 7)",
    expected: "42",
    tools: 0,
    result: || data::records(1),
    needs_new_session: false,
};

const WORKLOADS: [Workload; 9] = [
    Workload { name: "A trivial cell", ..PLAIN },
    Workload { name: "The same in a new session", needs_new_session: true, ..PLAIN },
    Workload { name: "The same with 500 tools", tools: 500, ..PLAIN },
    Workload {
        name: "3 calls that return 100 records each",
        source: "const all = await Promise.all([1, 2, 3].map((page) => tools.t0({ page })));
            text(all.flat().filter((record) => record.open).length)",
        expected: "150",
        tools: 20,
        result: || data::records(100),
        ..PLAIN
    },
    Workload {
        name: "200 calls in a row",
        source: "let n = 0; for (let i = 0; i < 200; i++) n += (await tools.t0({ i })).length; text(n)",
        expected: "200",
        tools: 1,
        ..PLAIN
    },
    Workload {
        name: "100 calls at once",
        source: "text((await Promise.all(Array.from({ length: 100 }, (_, i) => tools.t0({ i })))).length)",
        expected: "100",
        tools: 1,
        ..PLAIN
    },
    Workload {
        name: "Group 1 MB of records",
        source: "const byOwner = Map.groupBy(await tools.t0({}), (record) => record.owner);
            text([...byOwner].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, all]) => all.length).length)",
        expected: "50",
        tools: 1,
        result: || data::records(10_000),
        ..PLAIN
    },
    Workload {
        name: "Search 5 MB with a regular expression",
        source: r"const log = 'GET /orders/17?page=2 200 from 10.0.0.7 in 31 ms\n'.repeat(100_000);
            text([...log.matchAll(/(\d+\.\d+\.\d+\.\d+) in (\d+) ms/g)].length)",
        expected: "100000",
        ..PLAIN
    },
    Workload {
        name: "10 million steps of arithmetic",
        source: "let sum = 0; for (let i = 0; i < 1e7; i++) sum = (sum + i * 7) % 1000; text(sum)",
        expected: "0",
        ..PLAIN
    },
];

const fn job(name: &'static str, source: &'static str, result: fn() -> Value, expected: &'static str) -> Workload {
    Workload { name, source, expected, result, tools: 1, ..PLAIN }
}

/// Each fetches about a megabyte and boils it down.
const JOBS: [Workload; 7] = [
    job("Total a CSV file", include_str!("jobs/csv.js"), data::csv, "and 33306310"),
    job("Find the failures in a log", include_str!("jobs/log.js"), data::log, "cart=539 items=540 users=533"),
    job("Turn HTML into Markdown, and count its words", include_str!("jobs/page.js"), data::page, "766971 8"),
    job("Reshape records, and print them as JSON", include_str!("jobs/reshape.js"), || data::records(10_000), "647337"),
    job(
        "Sort and format a price table",
        include_str!("jobs/table.js"),
        || data::records(10_000),
        "user9         $155.25",
    ),
    job("Order a dependency graph", include_str!("jobs/order.js"), || data::records(10_000), "263"),
    job("Diff two lists", include_str!("jobs/diff.js"), || data::records(10_000), "860"),
];

/// Prints a line of a table: the figure of each host, and their ratio, which it also returns.
async fn row(name: &str, unit: &str, measure: impl AsyncFn(Server) -> f64) -> Option<f64> {
    let ours = measure(Server::start(&[]).await).await;
    let Some(server) = reference().await else {
        println!("| {name} | {ours:.2} {unit} |");
        return None;
    };
    let theirs = measure(server).await;
    println!("| {name} | {ours:.2} {unit} | {theirs:.2} {unit} | {:.2} |", theirs / ours);
    Some(theirs / ours)
}

pub async fn jobs() {
    let mut logarithms = Vec::new();
    for job in &JOBS {
        logarithms.extend(row(job.name, "ms", async |server| cpu_millis(&server, job).await).await.map(f64::ln));
    }
    if !logarithms.is_empty() {
        println!("| Geometric mean | | | {:.2} |", (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp());
    }
}

pub async fn all() {
    for workload in &WORKLOADS {
        row(workload.name, "ms", async |server| cpu_millis(&server, workload).await).await;
    }
    row("Starting the host", "ms", async |server| meter::cpu_millis(&server)).await;
    row("Memory of a waiting cell", "KiB", async |server| kibibytes_each(&server, PARKED_CELLS, true).await).await;
    row("Memory of an idle session", "KiB", async |server| kibibytes_each(&server, IDLE_SESSIONS, false).await).await;
    row("Memory of the empty host", "MiB", async |server| meter::memory(&server)).await;
}

fn catalog(tools: usize) -> Vec<wire::ToolDefinition> {
    let tool = |number| wire::ToolDefinition {
        name: format!("t{number}"),
        tool_name: Some(wire::ToolName { name: format!("t{number}"), namespace: None }),
        description: "Lists the records that match a filter, a page at a time. ".repeat(4),
        kind: wire::ToolKind::Function.into(),
        ..Default::default()
    };
    (0..tools).map(tool).collect()
}

/// The mean CPU time of the host's whole process tree for one cell.
async fn cpu_millis(server: &Server, workload: &Workload) -> f64 {
    let (channel, tools) = (server.channel().await, catalog(workload.tools));
    let mut session = Session::open(Wire::Codex, channel.clone()).await;
    let _answering = session.answer_calls((workload.result)().to_string().into_bytes()).await;
    let (before, began, mut cells) = (meter::cpu_millis(server), Instant::now(), 0);
    while began.elapsed() < PERIOD {
        if workload.needs_new_session {
            session = Session::open(Wire::Codex, channel.clone()).await;
        }
        // No two cells have the same source, so no cache of compiled code can help.
        let source = format!("{} // {cells}", workload.source);
        assert_eq!(session.run_with_catalog(source, tools.clone()).await, workload.expected, "{}", workload.name);
        cells += 1;
    }
    tokio::time::sleep(REST).await;
    (meter::cpu_millis(server) - before) / f64::from(cells)
}

async fn kibibytes_each(server: &Server, count: usize, parks_a_cell: bool) -> f64 {
    let (before, mut held, mut channel) = (meter::memory(server), Vec::new(), server.channel().await);
    for number in 1..=count {
        let session = held.push_mut(Session::open(Wire::Codex, channel.clone()).await);
        if parks_a_cell {
            assert_eq!(session.run(format!("text('parked'); yield_control(); {PARK}")).await, "parked");
        }
        // A connection carries only so many streams.
        if number.is_multiple_of(100) {
            channel = server.channel().await;
        }
    }
    tokio::time::sleep(REST).await;
    (meter::memory(server) - before) * 1024.0 / count as f64
}
