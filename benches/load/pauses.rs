//! What paused runs and named sessions cost.

use std::time::Instant;

use cellhost::client::{Client, Progress, Resume, Run, Script, State, Tool};
use futures_util::future::join_all;
use serde_json::json;

use crate::{REST, median, meter, support::Server};

const SAMPLES: usize = 300;

fn answer(progress: Progress) -> Resume {
    let State::Pending(calls) = progress.outcome.state else { panic!("{progress:?}") };
    let result = json!({ "id": calls[0].invocation_id, "title": "A record of the usual size", "open": true, "n": 1 });
    Resume::new(progress.continuation.unwrap()).output(&calls[0].invocation_id, &result)
}

async fn pause_after(client: &Client, calls: usize) -> Resume {
    let source =
        format!("let sum = 0; for (let i = 0; i <= {calls}; i++) sum += (await tools.t({{ i }})).n; text(sum)");
    let mut progress = client.run(Run::new(source).tool(Tool::declared("t"))).await.unwrap();
    for _ in 0..calls {
        progress = client.resume(answer(progress)).await.unwrap();
    }
    answer(progress)
}

/// The median time and the mean CPU time of the whole process tree, in milliseconds.
async fn cost(server: &Server, samples: usize, mut step: impl AsyncFnMut(usize)) -> [f64; 2] {
    tokio::time::sleep(REST).await;
    let (before, mut times) = (meter::cpu_millis(server), Vec::new());
    for sample in 0..samples {
        let began = Instant::now();
        step(sample).await;
        times.push(began.elapsed());
    }
    tokio::time::sleep(REST).await;
    [median(times), (meter::cpu_millis(server) - before) / samples as f64]
}

pub async fn resumes() {
    let server = Server::start(&["--kept-run-time=1h", "--max-kept-runs=300"]).await;
    let client = server.client().await;
    let trivial = async |n: usize| {
        assert_eq!(client.run(Run::new(format!("text({n})"))).await.unwrap().outcome.text(), n.to_string())
    };
    let [time, cpu] = cost(&server, 10 * SAMPLES, trivial).await;
    println!("a trivial Run: {time:.2} ms, {cpu:.2} ms of CPU");

    let pause_and_resume = async |_| {
        assert_eq!(client.resume(pause_after(&client, 0).await).await.unwrap().outcome.text(), "1");
    };
    let [time, cpu] = cost(&server, SAMPLES, pause_and_resume).await;
    println!("a Run that pauses, and its Resume: {time:.2} ms, {cpu:.2} ms of CPU");

    // The hosts share the default ledger, and only the first has the runs' processes.
    let other = Server::start(&[]).await;
    for (way, resumer) in [("kept", &server), ("replayed", &other)] {
        let paused = join_all((0..SAMPLES).map(|_| pause_after(&client, 100))).await;
        let client = resumer.client().await;
        let resume = async |n: usize| assert_eq!(client.resume(paused[n].clone()).await.unwrap().outcome.text(), "101");
        let [time, cpu] = cost(resumer, SAMPLES, resume).await;
        println!("a Resume after 100 calls, {way}: {time:.2} ms, {cpu:.2} ms of CPU");
    }
}

/// Runs of many steps, at one length and at ten times it.
pub async fn steps() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let page = || json!(Vec::from_iter((0..128).map(|_| uuid::Uuid::new_v4().to_string())));
    let cases = [
        ("Resume with 5 KB results", 200, "await tools.t(i)", false),
        ("the same with a run_id", 200, "await tools.t(i)", true),
        ("Resume with 1 KB of output", 150, "text('x'.repeat(1000)); await tools.t(i)", false),
        ("the same with a run_id", 150, "text('x'.repeat(1000)); await tools.t(i)", true),
    ];
    for (name, base, step, is_named) in cases {
        let mut costs = Vec::new();
        for steps in [base, 10 * base] {
            let whole_run = async |_| {
                let run = Run::new(format!("for (let i = 0; i < {steps}; i++) {{ {step} }}")).tool(Tool::declared("t"));
                let run = if is_named { run.run_id(uuid::Uuid::new_v4().to_string()) } else { run };
                let mut progress = client.run(run).await.unwrap();
                while let State::Pending(calls) = &progress.outcome.state {
                    let resume = Resume::new(progress.continuation.unwrap()).output(&calls[0].invocation_id, &page());
                    progress = client.resume(resume).await.unwrap();
                }
                assert_eq!(progress.outcome.state, State::Completed);
            };
            costs.push(cost(&server, 3, whole_run).await);
        }
        let ([time, cpu], [more_time, more_cpu]) = (costs[0], costs[1]);
        println!(
            "{name}, {base} steps to ten times that: {time:.0} ms x{:.1}, {cpu:.0} ms of CPU x{:.1}",
            more_time / time,
            more_cpu / cpu
        );
    }
}

pub async fn named_session() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let run = async |source: String| client.run(Run::new(source).session_id("bench")).await.unwrap().outcome.text();
    let fill = "for (let n = 0; n < 50; n++) store('k' + n, String(n).padEnd(1e5, 'x')); text('full')";
    assert_eq!(run(fill.into()).await, "full");
    let session = client.session().session_id("bench").open().await.unwrap();

    let write = |n: usize| format!("store('small', {n}); text({n})");
    let by_run = cost(&server, SAMPLES, async |n| assert_eq!(run(write(n)).await, n.to_string())).await;
    let by_stream = async |n| assert_eq!(session.run(Script::new(write(n))).await.unwrap().text, n.to_string());
    let by_stream = cost(&server, SAMPLES, by_stream).await;
    let read = async |_| assert_eq!(run("text(load('k7').length)".into()).await, "100000");
    let read = cost(&server, SAMPLES, read).await;
    let figures =
        [("a Run writes one small key", by_run), ("a stream's script does", by_stream), ("a Run loads 100 KB", read)];
    for (name, [time, cpu]) in figures {
        println!("with 5 MB stored, {name}: {time:.2} ms, {cpu:.2} ms of CPU");
    }
}

pub async fn paused() {
    const WORKERS: usize = 4;
    let server = Server::start(&[]).await;
    let (client, mut total) = (server.client().await, 0);
    let first = pause_after(&client, 0).await;
    for count in [1000, 8000] {
        join_all((0..WORKERS).map(async |_| {
            for _ in 0..count / WORKERS {
                drop(pause_after(&client, 0).await);
            }
        }))
        .await;
        total += count;
        tokio::time::sleep(REST).await;
        println!("{total} paused runs: {}", meter::holdings(&server));
    }
    assert_eq!(client.resume(first).await.unwrap().outcome.text(), "1");
}
