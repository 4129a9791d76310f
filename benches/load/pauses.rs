//! What paused runs cost.

use std::time::Instant;

use cellhost::client::{Client, Progress, Resume, Run, State, Tool};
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
    let [base_time, base_cpu] = cost(&server, 10 * SAMPLES, trivial).await;
    println!("a trivial Run: {base_time:.2} ms, {base_cpu:.2} ms of CPU");

    let paused = join_all((0..SAMPLES).map(|_| pause_after(&client, 100))).await;
    // The first Resume of each takes its process, so the second has to replay.
    for way in ["kept", "replayed"] {
        let resume = async |n: usize| assert_eq!(client.resume(paused[n].clone()).await.unwrap().outcome.text(), "101");
        let [time, cpu] = cost(&server, SAMPLES, resume).await;
        println!(
            "a Resume after 100 calls, {way}: {time:.2} ms x{:.1}, {cpu:.2} ms of CPU x{:.1}",
            time / base_time,
            cpu / base_cpu
        );
    }
}

pub async fn paused() {
    const WORKERS: usize = 4;
    let server = Server::start(&[]).await;
    let (client, mut total) = (server.client().await, 0);
    let first = pause_after(&client, 0).await;
    for count in [1000, 9000, 40_000, 50_000] {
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
