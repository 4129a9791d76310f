//! Four hosts share a ledger and are killed at every call of three runs, while requests race on all of them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use cellhost::client::{Client, Outcome, PendingCall, Resume, Run, Script, State, Tool};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::json;
use tokio::sync::Notify;

use crate::{
    mcp::host_of,
    postgres::Postgres,
    runs::calls,
    support::{Server, certificates::Authority, mcp::FakeMcp, soon},
};

const SOURCE: &str = "const tell = call => call.then(() => 'sent', error => error.delivery).then(text);
    await tell(tools.fake__echo({ n: 0 }));
    await tools.fake__whoami();
    await tell(tools.own());
    await Promise.all([tell(tools.fake__echo({ n: 1 })), tell(tools.own())])";
const WRITES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Named,
    Handles,
    Stream,
}

/// Sees every call, wherever it is carried out.
#[derive(Default)]
struct Witness {
    writes: Mutex<HashMap<String, usize>>,
    seen: Mutex<HashSet<String>>,
    new_call: Notify,
}

impl Witness {
    /// Returns whether the call is to get its answer. Every second new call does not.
    fn note(&self, id: &str, is_write: bool, parity: usize) -> bool {
        if is_write {
            *self.writes.lock().entry(id.into()).or_default() += 1;
        }
        let mut seen = self.seen.lock();
        if !seen.insert(id.into()) {
            return true;
        }
        self.new_call.notify_one();
        seen.len() % 2 == parity
    }
}

/// What a caller keeps of its run while the hosts come and go.
struct Caller {
    way: Way,
    parity: usize,
    witness: Arc<Witness>,
    pause: Option<(Vec<u8>, Vec<PendingCall>)>,
    outcome: Option<Outcome>,
}

impl Caller {
    async fn finish(&mut self, clients: &[Client]) {
        while self.outcome.is_none() {
            // Without a name or a pause, each request would begin a run of its own.
            let racers = if self.way == Way::Named || self.pause.is_some() { clients } else { &clients[..1] };
            let replies = join_all(racers.iter().map(|client| self.send_next_request(client))).await;
            for (outcome, pause) in replies.into_iter().flatten() {
                if pause.is_some() { self.pause = pause } else { self.outcome = Some(outcome) }
            }
        }
    }

    async fn send_next_request(&self, client: &Client) -> Option<(Outcome, Option<(Vec<u8>, Vec<PendingCall>)>)> {
        let run_id = if self.way == Way::Named { format!("run {}", self.parity) } else { String::new() };
        let resume = self.pause.as_ref().map(|(handle, open)| {
            let start = if run_id.is_empty() { Resume::new(&handle[..]) } else { Resume::of_run(&run_id) };
            open.iter().fold(start, |resume, call| match call.needs_approval {
                true => resume.approve(&call.invocation_id),
                false => resume.output(&call.invocation_id, &json!(0)),
            })
        });
        if self.way == Way::Stream {
            let session = client.session().mcp_server("fake").can_approve().tool(self.own_tool()).open().await.ok()?;
            let result = session.run(resume.map_or_else(|| Script::new(SOURCE), Script::resume)).await.ok()?;
            return Some((result.outcome, result.paused.map(|paused| (paused.continuation, paused.calls))));
        }
        let run = Run::new(SOURCE).mcp_server("fake").can_approve().tool(Tool::declared("own")).run_id(run_id);
        let progress = match resume {
            Some(resume) => client.resume(resume).await.ok()?,
            None => client.run(run).await.ok()?,
        };
        let open = calls(&progress).to_vec();
        for call in open.iter().filter(|call| !call.answered_by_host && !call.repeated) {
            self.witness.note(&call.invocation_id, true, self.parity);
        }
        Some((progress.outcome, progress.continuation.map(|handle| (handle, open))))
    }

    fn own_tool(&self) -> Tool {
        let (witness, parity) = (self.witness.clone(), self.parity);
        Tool::new("own", move |call| {
            let is_answered = witness.note(&call.invocation_id, true, parity);
            async move {
                if !is_answered {
                    call.cancellation.cancelled().await;
                }
                Ok(json!(0))
            }
        })
    }
}

async fn kill_at_every_step(ledger: &[&str]) {
    let (fake, mut random) = (FakeMcp::start().await, ChaCha8Rng::seed_from_u64(16));
    let flags = [ledger, &["--ledger-lease=1s", "--ask=writes"]].concat();
    let mut unknown = 0;
    for parity in [0, 1] {
        let witness = Arc::<Witness>::default();
        let upstreams_witness = witness.clone();
        fake.script(move |message| {
            let id = message["params"]["_meta"]["cellhost/invocationId"].as_str()?;
            (!upstreams_witness.note(id, message["params"]["name"] == "echo", parity)).then(Vec::new)
        });
        let mut callers = [Way::Named, Way::Handles, Way::Stream].map(|way| Caller {
            way,
            parity,
            witness: witness.clone(),
            pause: None,
            outcome: None,
        });
        while callers.iter().any(|caller| caller.outcome.is_none()) {
            let hosts = join_all((0..4).map(|_| host_of(&fake, &flags))).await;
            let clients = join_all(hosts.iter().map(Server::client)).await;
            let fatal_moment = async {
                witness.new_call.notified().await;
                tokio::time::sleep(Duration::from_millis(random.random_range(0..30))).await;
            };
            let finishing = join_all(callers.iter_mut().map(|caller| caller.finish(&clients)));
            soon(async {
                tokio::select! { _ = finishing => {}, () = fatal_moment => {} }
            })
            .await;
        }
        for outcome in callers.map(|caller| caller.outcome.unwrap()) {
            assert_eq!(outcome.state, State::Completed);
            unknown += outcome.text().matches("unknown").count();
        }
        let writes = witness.writes.lock();
        assert!(writes.values().all(|times| *times == 1) && writes.len() <= 3 * WRITES, "{writes:?}");
    }
    assert!(unknown >= 3, "{unknown}");
}

#[tokio::test]
async fn no_write_is_made_twice_whenever_the_hosts_of_the_default_file_die() {
    kill_at_every_step(&[]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's initdb and postgres"]
async fn no_write_is_made_twice_whenever_the_hosts_of_a_database_die() {
    let postgres = Postgres::start(&Authority::new()).await;
    kill_at_every_step(&["--ledger", &postgres.url]).await;
}
