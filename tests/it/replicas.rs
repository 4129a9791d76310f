//! Three replicas, each with its own Codex, on one PostgreSQL and behind HAProxy with the config in `deploy/`.

use std::{
    collections::{HashMap, HashSet},
    process::Stdio,
    sync::atomic::{AtomicU8, Ordering},
};

use cellhost::client::{Client, Error, Prompt, Tool, TurnStatus};
use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr, Command},
};
use tokio_util::sync::CancellationToken;
use tonic::{Code, transport::Channel};

use crate::{
    approvals::ECHOES,
    code_mode::Lease,
    mcp::listing,
    postgres::Postgres,
    support::{
        Files, PARK, Server, assert_has, cellhost,
        certificates::Authority,
        codex::{AppServer, Codex},
        eventually, finish,
        mcp::FakeMcp,
        soon, try_cell, try_outcome,
    },
};

const USERS: [&str; 6] = ["u1", "u2", "u3", "u4", "u5", "u6"];

pub struct Cluster {
    /// The proxy's config has fixed ports, so each member takes a loopback address of its own.
    network: String,
    files: Files,
    pub mcp: FakeMcp,
    pub homes: Vec<Codex>,
    pub replicas: HashMap<usize, Server>,
    postgres: Postgres,
    proxy: Option<(Child, Lines<BufReader<ChildStderr>>)>,
}

impl Cluster {
    pub async fn start() -> Self {
        static CLUSTERS: AtomicU8 = AtomicU8::new(1);
        let network = format!("127.{}.{}", CLUSTERS.fetch_add(1, Ordering::Relaxed), std::process::id() % 256);
        let (files, codex, postgres) = (Files::new(), Codex::set_up().await, Postgres::start(&Authority::new()).await);
        files.write("tokens", "team secret\nother other");
        let (homes, mcp) = (vec![codex.sibling(), codex.sibling(), codex], FakeMcp::start().await);
        let mut cluster = Self { network, files, mcp, homes, replicas: HashMap::new(), postgres, proxy: None };
        let mut proxy = Command::new("haproxy");
        proxy.args(["-db", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/haproxy.cfg")]);
        for index in 0..3 {
            cluster.start_replica(index).await;
            proxy.env(format!("HOST_{index}"), cluster.host(index));
        }
        let mut proxy = proxy.env("BIND", cluster.host(9)).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let log = BufReader::new(proxy.stderr.take().unwrap()).lines();
        cluster.proxy = Some((proxy, log));
        eventually(async || Channel::from_shared(cluster.url(50052)).unwrap().connect().await.is_ok()).await;
        cluster
    }

    fn host(&self, index: usize) -> String {
        format!("{}.{}", self.network, index + 1)
    }

    fn url(&self, port: u16) -> String {
        format!("http://{}:{port}", self.host(9))
    }

    pub async fn start_replica(&mut self, index: usize) {
        let (host, codex, mut command) = (self.host(index), &self.homes[index], cellhost());
        codex.isolate(&mut command).arg("serve").arg("--codex").arg(&codex.program);
        command.args([format!("--listen=grpc://{host}:50051"), format!("--code-mode-listen=grpc://{host}:50052")]);
        command.args(["--token-file", &self.files.path("tokens"), "--shutdown-delay=2s"]);
        command.args(["--ledger", &self.postgres.url, "--ledger-lease=6s", "--audit-log", &self.files.path("audit")]);
        command.args(["--mcp-config", &listing(&self.files, &json!({ "fake": self.mcp.stdio() })), "--allow-mcp=*"]);
        self.replicas.insert(index, Server::spawn(&mut command).await);
    }

    /// Waits until the proxy has logged the replica as `state` in every pool.
    pub async fn until_seen(&mut self, index: usize, state: &str) {
        let mut awaited =
            HashSet::from(["cells", "leases", "turns"].map(|pool| format!("{pool}{} is {state}", index + 1)));
        while !awaited.is_empty() {
            let line = soon(self.proxy.as_mut().unwrap().1.next_line()).await.unwrap().unwrap();
            // Each change is both a warning and a log line.
            awaited.retain(|text| !(line.starts_with("Server") && line.contains(text)));
        }
    }

    pub async fn client(&self, token: &str) -> Client {
        Client::builder(&self.url(50051)).bearer_token(token).connect().await.unwrap()
    }

    pub fn audit_log(&self) -> String {
        std::fs::read_to_string(self.files.path("audit")).unwrap()
    }

    async fn lease(&self) -> Lease {
        let channel = Channel::from_shared(self.url(50052)).unwrap().connect().await.unwrap();
        Lease::open_on(channel, Default::default()).await.unwrap()
    }
}

/// One turn, in which Codex runs a cell that calls the caller's tool.
async fn converse(client: &Client, user: &str, number: usize) -> Result<(), Error> {
    let source = format!("await new Promise(r => setTimeout(r, 200)); text(await tools.mark({{n: {number}}}))");
    let steps = json!([{ "exec": source }]);
    let mark = Tool::new("mark", move |_| async move { Ok(json!(format!("mark {number}"))) });
    let prompt =
        Prompt::new(steps.to_string()).conversation(user).instructions(format!("You work for {user}.")).tool(mark);
    let result = soon(client.run_turn(prompt).await?.finish()).await?;
    assert_eq!(result.status, TurnStatus::Completed, "{result:?}");
    assert_has(result.text, &format!("mark {number}"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Codex, PostgreSQL and HAProxy"]
async fn a_rolling_restart_loses_no_cell_turn_or_conversation() {
    let (mut cluster, done) = (Cluster::start().await, CancellationToken::new());
    let clients = join_all(USERS.map(|_| cluster.client("secret"))).await;
    let cells = join_all(clients.iter().map(async |client| {
        while !done.is_cancelled() {
            let source = "await new Promise(r => setTimeout(r, 300)); text('whole')";
            assert_eq!(try_cell(client, source).await.unwrap(), "whole");
        }
    }));
    let turns = join_all(USERS.iter().zip(&clients).map(async |(user, client)| {
        let mut taken = 0;
        while !done.is_cancelled() {
            converse(client, user, taken).await.unwrap();
            taken += 1;
        }
        taken
    }));
    let restarts = async {
        for index in 0..3 {
            cluster.replicas.remove(&index).unwrap().stop().await;
            cluster.until_seen(index, "DOWN").await;
            cluster.start_replica(index).await;
            cluster.until_seen(index, "UP").await;
        }
        done.cancel();
    };
    let (_, taken, ()) = tokio::join!(cells, turns, restarts);

    for ((user, client), taken) in USERS.iter().zip(&clients).zip(taken) {
        converse(client, user, taken).await.unwrap();
        let history = &cluster.homes[0].model.latest_with(&format!("work for {user}")).unwrap();
        assert!(taken > 0);
        (0..=taken).for_each(|number| assert_has(history, &format!("mark {number}")));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Codex, PostgreSQL and HAProxy"]
async fn killing_a_replica_harms_only_its_own_sessions() {
    let mut cluster = Cluster::start().await;
    let (client, mut sessions, mut leases) = (cluster.client("secret").await, Vec::new(), Vec::new());
    for _ in 0..6 {
        let (session, mut lease) = (client.session().open().await.unwrap(), cluster.lease().await);
        try_outcome(&session, "store('k', 'kept')").await.unwrap();
        lease.run_routed("store('k', 'kept')").await.unwrap();
        sessions.push(session);
        leases.push(lease);
    }
    assert_eq!(leases.iter().map(|lease| lease.route.clone()).collect::<HashSet<_>>().len(), 3);

    // Real Codex, whose three threads land on the three replicas.
    let codex = Codex::set_up().await;
    let mut app = AppServer::start(&codex, &codex.program, &["--code-mode-host", &cluster.url(50052)]).await;
    let mut threads = Vec::new();
    for _ in 0..3 {
        let thread = app.request("thread/start", json!({ "ephemeral": true })).await["thread"]["id"].take();
        app.turn(&thread, json!([{ "exec": "store('k', 'kept')" }])).await;
        assert_has(app.turn(&thread, json!([{ "exec": "text('before: ' + load('k'))" }])).await, "before: kept");
        threads.push(thread);
    }

    cluster.replicas.remove(&0).unwrap().process.kill().await.unwrap();
    let kept = join_all(sessions.iter().map(|session| try_outcome(session, "text(load('k'))"))).await;
    assert_eq!(kept.iter().flatten().filter(|outcome| outcome.text() == "kept").count(), 4, "{kept:?}");
    let kept = join_all(leases.iter_mut().map(|lease| lease.run_routed("text(load('k'))"))).await;
    assert_eq!(kept.iter().flatten().filter(|text| *text == "completed kept").count(), 4, "{kept:?}");
    for lost in kept.iter().filter_map(|result| result.as_ref().err()) {
        assert_eq!(lost.code(), Code::Unavailable);
        assert_eq!(lost.metadata().get("x-code-mode-route-lost").unwrap(), "true");
    }
    let mut intact = 0;
    for thread in &threads {
        intact += usize::from(
            app.turn(thread, json!([{ "exec": "text('after: ' + load('k'))" }])).await.contains("after: kept"),
        );
        // Codex spends one `exec` on telling the model that its runtime was replaced.
        assert_has(app.turn(thread, json!([{ "exec": "1" }, { "exec": "text(6 * 7)" }])).await, "42");
    }
    assert_eq!(intact, 2);

    for user in USERS {
        converse(&client, user, 0).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Codex, PostgreSQL, HAProxy and grpcurl"]
async fn a_request_that_has_acted_is_not_sent_again_when_its_replica_dies() {
    let source = format!("await tools.fake__echo({{}}); {PARK}");
    let turn = json!({ "prompt": json!([{ "exec": source }]).to_string(), "settings": { "mcp_servers": ["fake"] } });
    let open = json!({ "open": { "mcp_servers": ["fake"] } });
    for (method, data) in [
        ("CellService/Run", json!({ "source": source, "mcp_servers": ["fake"] }).to_string()),
        ("CellService/Session", format!("{open}{}", json!({ "execute": { "source": source } }))),
        ("AgentService/RunTurn", turn.to_string()),
    ] {
        let cluster = Cluster::start().await;
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args(["-plaintext", "-H", "authorization: Bearer secret", "-d", &data]);
        grpcurl.args([format!("{}:50051", cluster.host(9)), format!("cellhost.v1.{method}")]).kill_on_drop(true);
        let killing = async {
            cluster.mcp.received(ECHOES, 1).await;
            // Only the replica that has made the call has started the MCP server.
            let busy = cluster.replicas.values().find(|replica| !replica.children("cat").is_empty()).unwrap();
            busy.signal(busy.pid, rustix::process::Signal::KILL);
            cluster.mcp.received(ECHOES, 2).await
        };
        tokio::select! {
            (status, ..) = finish(&mut grpcurl, "") => assert_ne!(status, 0, "{method}"),
            _ = killing => panic!("{method} was sent again"),
        }
    }
}
