//! Two tenants converse through the proxy while replicas are killed and restarted at random.
//!
//! `SEED` and `KILLS` choose another or a longer run.

use std::{collections::HashMap, env, sync::Arc, time::Duration};

use cellhost::client::{Client, Code, Error, Prompt, Tool, Transcript, TurnResult, TurnStatus};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    replicas::Cluster,
    support::{assert_refused, eventually, soon},
};

/// Each tenant's token. Both use the same keys and request ids.
const TENANTS: [&str; 2] = ["secret", "other"];
const KEYS: [&str; 2] = ["a", "b"];
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// No death of a replica may cause one of these.
const FINAL_CODES: [Code; 5] =
    [Code::ABORTED, Code::ALREADY_EXISTS, Code::FAILED_PRECONDITION, Code::NOT_FOUND, Code::RESOURCE_EXHAUSTED];

/// A turn writes its mark twice: through one of the host's servers, and through a tool of the caller's.
fn prompt(mark: &str, key: &str, serial: usize, progress: &Arc<watch::Sender<usize>>) -> Prompt {
    let source = format!("await tools.fake__echo({{ mark: '{mark}' }}); text(await tools.mine({{}}))");
    let (answer, progress) = (format!("answered {mark}"), progress.clone());
    let mine = Tool::new("mine", move |_| {
        progress.send_modify(|calls| *calls += 1);
        std::future::ready(Ok(json!(answer)))
    });
    let prompt = Prompt::new(json!([{ "exec": source }]).to_string()).conversation(key).request_id(serial.to_string());
    prompt.mcp_server("fake").tool(mine).detach().queue_if_busy()
}

/// Sends a request until it has a result, as a caller does whose replica may die at any time.
async fn result_of(client: &Client, prompt: impl Fn() -> Prompt) -> (String, TurnResult) {
    let attempt = async || {
        let turn = client.run_turn(prompt()).await?;
        Ok::<_, Error>((turn.control().id().to_owned(), turn.finish().await?))
    };
    soon(async {
        loop {
            match attempt().await {
                Ok(ended) => return ended,
                Err(Error::Refused(refusal)) if FINAL_CODES.contains(&refusal.code) => panic!("{refusal:?}"),
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Codex, PostgreSQL and HAProxy"]
async fn no_turn_is_lost_repeated_or_seen_by_another_tenant() {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (mut random, kills) = (ChaCha8Rng::seed_from_u64(number("SEED", 28)), number("KILLS", 6));
    let (mut cluster, done, progress) =
        (Cluster::start().await, CancellationToken::new(), Arc::new(watch::Sender::new(0)));
    let clients = join_all(TENANTS.map(|token| cluster.client(token))).await;
    let conversations: Vec<_> =
        TENANTS.iter().zip(&clients).flat_map(|(tenant, client)| KEYS.map(|key| (tenant, client, key))).collect();
    let results = Mutex::new(HashMap::new());

    // Each conversation has two callers that race to send the same requests.
    let callers = join_all(conversations.iter().chain(&conversations).map(async |&(tenant, client, key)| {
        for serial in (0..).take_while(|_| !done.is_cancelled()) {
            let mark = format!("<{tenant} {key} {serial}>");
            let ended = result_of(client, || prompt(&mark, key, serial, &progress)).await;
            let first = results.lock().entry(mark).or_insert(ended.clone()).clone();
            assert_eq!(format!("{first:?}"), format!("{ended:?}"));
        }
    }));
    let kills = async {
        for _ in 0..kills {
            let (index, calls) = (random.random_range(0..3), *progress.borrow() + random.random_range(2..12));
            soon(progress.subscribe().wait_for(|made| *made >= calls)).await.unwrap();
            // The kill falls at any step of a turn.
            tokio::time::sleep(Duration::from_millis(random.random_range(0..200))).await;
            let replica = cluster.replicas.remove(&index).unwrap();
            if random.random_bool(0.75) {
                replica.kill().await
            } else {
                replica.stop().await
            }
            cluster.start_replica(index).await;
        }
        done.cancel();
    };
    tokio::join!(callers, kills);

    let (results, calls) = (results.into_inner(), cluster.mcp.received("tools/call", 0).await);
    let (requests, audit) = (cluster.homes[0].model.requests(0).await, cluster.audit_log());
    let has = |request: &Value, tenant| request.to_string().contains(&format!("<{tenant} "));
    assert!(requests.iter().all(|request| !TENANTS.iter().all(|tenant| has(request, tenant))));
    let mut lost = 0;
    for &(tenant, client, key) in &conversations {
        let history = result_of(client, || Prompt::new("last").conversation(key).request_id("last")).await.1.text;
        let items = format!("{:?}", client.list_items(Transcript::of(key).page_size(1000)).await.unwrap());
        let mut place = 0;
        for (serial, mark) in (0..).map(|serial| (serial, format!("<{tenant} {key} {serial}>"))) {
            let Some(ended @ (id, result)) = results.get(&mark) else { break };
            let repeated = result_of(client, || prompt(&mark, key, serial, &progress)).await;
            assert_eq!(format!("{repeated:?}"), format!("{ended:?}"));
            let sent = calls.iter().filter(|call| call["params"]["arguments"]["mark"] == *mark).count();
            match &result.status {
                TurnStatus::Completed => {
                    assert!(
                        sent == 1 && result.text.contains(&format!("answered {mark}")),
                        "{mark}: {sent} {result:?}"
                    );
                    place += history[place..].find(&mark).unwrap_or_else(|| panic!("{mark} is missing from {history}"));
                }
                TurnStatus::Failed(error) if error.outcome_unknown && sent <= 1 => lost += 1,
                other => panic!("{mark}: {other:?}, sent {sent} times"),
            }
            assert!(history.matches(&mark).count() <= 1, "{mark} ran twice");
            assert!(
                sent == 0 || items.contains(&format!(r#"\"mark\":\"{mark}\""#)),
                "the call of {mark} is not listed"
            );
            assert!(audit.lines().filter(|line| line.contains(id) && line.contains(r#""event":"turn""#)).count() <= 1);
            let stranger = &clients[usize::from(*tenant == TENANTS[0])];
            assert_refused(stranger.watch_turn(cellhost::client::Watch::new(id)).await.unwrap_err(), Code::NOT_FOUND);
        }
        client.delete_conversation(key).await.unwrap();
    }
    println!("{} turns, of which {lost} were lost", results.len());
    assert!(lost > 0 && lost < results.len() / 2, "{lost} of {}", results.len());
    eventually(async || {
        !cluster.homes.iter().flat_map(|home| home.histories()).any(|text| text.contains("fake__echo({"))
    })
    .await;
}
