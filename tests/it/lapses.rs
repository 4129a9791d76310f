//! A stream lasts only as long as the credential that opened it.

use std::time::{SystemTime, UNIX_EPOCH};

use cellhost::client::{Client, Session};
use serde_json::json;

use crate::support::{
    Files, Server, assert_has, bearing, certificates::Authority, fake::Fake, jwt::SigningKey, parked, soon, try_cell,
    try_outcome, turns::prompt, v1,
};

/// The stream ends without a further request, and takes its running cell with it.
async fn assert_ends(session: &Session, cause: impl FnOnce(), why: &str) {
    let cell = parked(session, "").await;
    cause();
    assert_has(soon(cell.finish()).await.unwrap_err(), why);
    assert_has(try_outcome(session, "text(1)").await.unwrap_err(), why);
}

#[tokio::test]
async fn a_stream_ends_with_its_token() {
    let files = Files::new();
    let server = Server::start(&["--token-file", &files.write("tokens", "ann a\nbob b\ncy c")]).await;
    let open = async |token| server.client_with(token).await.session().open().await.unwrap();
    let (ann, bob, cy) = (open("a").await, open("b").await, open("c").await);
    assert_ends(&ann, || drop(files.write("tokens", "bob b\ncy c")), "has been withdrawn").await;
    assert_ends(&cy, || drop(files.write("tokens", "bob b\nother c")), "has been withdrawn").await;
    assert_eq!(try_outcome(&bob, "text(1)").await.unwrap().text(), "1");
}

#[tokio::test]
async fn a_stream_ends_with_its_jwt() {
    let key = SigningKey::new(1);
    let provider = key.provider().await;
    let server = Server::start(&["--jwt-issuer", &provider.origin, "--jwt-audience=cells"]).await;
    let expiry = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 4;
    let claims = json!({ "iss": provider.origin, "aud": "cells", "sub": "ann", "exp": expiry });
    let token = key.token(json!({ "alg": "EdDSA" }), claims);
    assert_ends(&server.client_with(&token).await.session().open().await.unwrap(), || (), "has expired").await;
}

#[tokio::test]
async fn a_stream_ends_with_its_certificate() {
    let (files, authority) = (Files::new(), Authority::new());
    let ((certificate, key), ca) = (authority.certify_server(&files), files.write("ca.pem", authority.pem()));
    let server = Server::start(&["--tls-cert", &certificate, "--tls-key", &key, "--tls-client-ca", &ca]).await;
    let (certificate, key) = authority.certify("ann");
    let client = Client::builder(&server.url).ca_certificate(authority.pem()).identity(certificate, key);
    let client = client.connect().await.unwrap();
    let distrust = || drop(files.write("ca.pem", Authority::new().pem()));
    assert_ends(&client.session().open().await.unwrap(), distrust, "has been withdrawn").await;
    assert_has(try_cell(&client, "").await.unwrap_err(), "no longer trusted");
}

#[tokio::test]
async fn a_detached_turn_outlives_its_token_but_not_its_caller() {
    let (mut fake, files) = (Fake::start().await, Files::new());
    let host = fake.host(&["--token-file", &files.write("tokens", "ann old")]).await;
    let mut agents = host.agents().await;
    let request = bearing("old", v1::RunTurnRequest { detach: true, ..prompt("k", "hi") });
    let mut events = tokio::join!(agents.run_turn(request), fake.accept("U")).0.unwrap().into_inner();
    files.write("tokens", "ann new");
    while soon(events.message()).await.is_ok() {}

    // Had the turn been interrupted, Codex would hear of that first.
    fake.ask(json!("question"), "future/request", "U", json!({}));
    assert_eq!(fake.next().await["id"], "question");
    files.write("tokens", "bob b");
    fake.expect("turn/interrupt").await;
}
