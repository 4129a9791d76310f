//! Who may call, and what each caller may see and use.

use cellhost::client::{Client, Execute, Prompt, State};
use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig},
};

use crate::{
    code_mode::Lease,
    support::{
        Files, PARK, Server, assert_has, bearing, cellhost,
        certificates::Authority,
        eventually,
        fake::Fake,
        finish, parked, soon, try_cell,
        turns::{Agents, prompt},
        v1,
    },
};

const TOKENS: &str = "red red-secret\nblue blue-secret\n";

#[tokio::test]
async fn tokens_are_required_and_follow_their_file() {
    let files = Files::new();
    let file = files.write("tokens", "\u{feff}# callers\r\n\r\nred  red-secret \r\n");
    let (server, mut log) = Server::start_logged(&["--token-file", &file]).await;
    let (red, blue) = (server.client_with("red-secret").await, server.client_with("blue-secret").await);
    assert_eq!(try_cell(&red, "text(1)").await.unwrap(), "1");
    assert_has(try_cell(&blue, "").await.unwrap_err(), "not known");
    assert_has(try_cell(&server.client().await, "").await.unwrap_err(), "needs a bearer token");

    files.write("tokens", "a-secret-without-a-name\n");
    log.find("line 1").await;
    try_cell(&red, "").await.expect("a broken file leaves the old tokens in force");

    files.write("tokens", "blue blue-secret");
    eventually(async || try_cell(&blue, "").await.is_ok()).await;
    assert_has(try_cell(&red, "").await.unwrap_err(), "not known");
    server.stop().await;
    assert!(!format!("{:?}", log.whole().await).contains("secret"));
}

#[tokio::test]
async fn a_client_certificate_names_the_caller() {
    let (files, authority) = (Files::new(), Authority::new());
    let ((certificate, key), ca) = (authority.certify_server(&files), files.write("ca.pem", authority.pem()));
    let flags = ["--tls-cert", &certificate, "--tls-key", &key, "--tls-client-ca", &ca, "--caller-max-sessions=1"];
    let server = Server::start(&flags).await;
    let trusting = || Client::builder(&server.url).ca_certificate(authority.pem());
    let open = async |(certificate, key)| trusting().identity(certificate, key).connect().await?.session().open().await;

    let _red = open(authority.certify("red")).await.unwrap();
    assert_has(open(authority.certify("red")).await.err().unwrap(), "limit of 1");
    open(authority.certify("blue")).await.unwrap();
    assert!(open(Authority::new().certify("green")).await.is_err());
    assert!(async { try_cell(&trusting().connect().await?, "").await }.await.is_err());
}

#[tokio::test]
async fn with_credentials_codexs_wire_has_only_its_own_listener() {
    let (files, authority) = (Files::new(), Authority::new());
    let ((certificate, key), tokens) = (authority.certify_server(&files), files.write("tokens", TOKENS));
    let listener = "--code-mode-listen=grpc://127.0.0.1:0";
    let flags = ["--token-file", &tokens, listener, "--code-mode-tls-cert", &certificate, "--code-mode-tls-key", &key];
    let (server, mut log) = Server::start_logged(&flags).await;
    assert!(Lease::open_on(server.channel().await, Default::default()).await.is_err());

    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority.pem()));
    let endpoint = Channel::from_shared(log.url_of("code-mode").await).unwrap().tls_config(tls).unwrap();
    let channel = endpoint.connect().await.unwrap();
    let mut lease = Lease::open_on(channel.clone(), Default::default()).await.unwrap();
    assert_eq!(lease.run("text(1)").await, "completed 1");
    let refusal = Agents::new(channel).run_turn(bearing("red-secret", prompt("", "hi"))).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unimplemented);
}

#[tokio::test]
async fn an_open_address_needs_credentials_or_a_waiver() {
    for flag in ["--listen=grpc://0.0.0.0:0", "--code-mode-listen=grpc://0.0.0.0:0"] {
        let (status, _, stderr) =
            finish(cellhost().env("CELLHOST_LISTEN", "grpc://127.0.0.1:0").args(["serve", flag]), "").await;
        assert_eq!(status, 1);
        assert_has(stderr, "--allow-unauthenticated");
    }
}

#[tokio::test]
async fn a_quota_binds_only_its_caller() {
    let files = Files::new();
    files.write("tokens", TOKENS);
    let settings = "token_file = 'tokens'\n[callers.red]\nmax_sessions = 1\nmax_cells = 2\nmax_memory = '64MiB'";
    let server = Server::start(&["--config", &files.write("cellhost.toml", settings)]).await;
    let (red, blue) = (server.client_with("red-secret").await, server.client_with("blue-secret").await);
    let (session, neighbour) = (red.session().open().await.unwrap(), blue.session().open().await.unwrap());
    assert_has(try_cell(&red, "").await.unwrap_err(), "limit of 1");

    let hoard = "globalThis.kept = new Uint8Array(100e6).fill(1)";
    let larger = parked(&neighbour, &format!("{hoard}; globalThis.more = kept.slice()")).await;
    let outcome = soon(session.execute(Execute::new(format!("{hoard}; {PARK}"))).await.unwrap().finish()).await;
    assert_has(format!("{:?}", outcome.unwrap().state), "limit of 64 MiB");
    assert_eq!(larger.terminate().await.unwrap().state, State::Terminated);

    let _open = (parked(&session, "").await, parked(&session, "").await);
    assert_has(session.execute(Execute::new("")).await.err().unwrap(), "limit of 2");
    assert_eq!(try_cell(&blue, "text(1)").await.unwrap(), "1");
}

#[tokio::test]
async fn a_caller_cannot_reach_anothers_conversation_or_turn() {
    let (files, mut fake) = (Files::new(), Fake::start().await);
    let host = fake.host(&["--token-file", &files.write("tokens", TOKENS), "--caller-max-turns=1"]).await;
    let red = host.client_with("red-secret").await;
    let (turn, ()) = tokio::join!(red.run_turn(Prompt::new("hi").conversation("k")), fake.accept("A"));
    let turn = turn.unwrap();
    assert_has(red.run_turn(Prompt::new("more")).await.err().unwrap(), "limit of 1");

    let mut agents = host.agents().await;
    let conversation = || v1::GetConversationRequest { conversation: "k".into() };
    assert_eq!(
        agents.get_conversation(bearing("blue-secret", conversation())).await.unwrap_err().code(),
        Code::NotFound
    );
    let watch = || v1::WatchTurnRequest { turn_id: turn.control().id().into(), ..Default::default() };
    assert_eq!(agents.watch_turn(bearing("blue-secret", watch())).await.unwrap_err().code(), Code::NotFound);
    agents.watch_turn(bearing("red-secret", watch())).await.unwrap();
    agents.get_conversation(bearing("red-secret", conversation())).await.unwrap();
}

#[tokio::test]
async fn only_the_admin_lists_and_ends_cells() {
    let files = Files::new();
    let (admin, caller) = (files.write("admin", "admin-secret\n"), files.write("caller", "red-secret\n"));
    let server = Server::start(&["--token-file", &files.write("tokens", TOKENS), "--admin-token-file", &admin]).await;
    let session = server.client_with("red-secret").await.session().open().await.unwrap();
    let cell = parked(&session, "").await;
    let command = async |words: &[&str], token: &str| {
        finish(cellhost().args(words).args(["--server", &server.url, "--bearer-file", token]), "").await
    };

    assert_has(command(&["ps"], &caller).await.2, "needs the admin token");
    assert_has(try_cell(&server.client_with("admin-secret").await, "").await.unwrap_err(), "not known");
    eventually(async || command(&["ps"], &admin).await.1.contains("timer")).await;
    let table = command(&["ps"], &admin).await.1;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[1], "red", "{table}");
    assert_eq!(command(&["kill", row[0]], &caller).await.0, 1);
    assert_eq!(command(&["kill", row[0]], &admin).await.0, 0);
    assert_has(format!("{:?}", soon(cell.finish()).await.unwrap().state), "Stopped");
    assert_eq!(command(&["kill", row[0]], &admin).await.0, 1);
}
