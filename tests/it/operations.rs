//! Staying up, and going down in order.

use std::time::Duration;

use cellhost::client::{Client, Execute};
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::oneshot,
};
use tonic::Code;

use crate::support::{
    PARK, Server, Stream, assert_has, assert_refused, cellhost, eventually, fake::Fake, finish, http_get, parked,
    run_request, soon, try_cell, turns::prompt, v1::cell_service_client::CellServiceClient,
};

#[tokio::test]
async fn sigterm_refuses_new_work_and_lets_running_work_finish() {
    let mut fake = Fake::start().await;
    let mut host = fake.host(&["--shutdown-grace=1h"]).await;
    let health = async |host: &Server| finish(cellhost().args(["health", host.address()]), "").await.0;
    let mut stream = Stream::open(&host).await;
    stream.execute("text(await tools.t())", Default::default()).await;
    let call = stream.call().await;
    let (turn, ()) = tokio::join!(host.run_turn(prompt("k", "hi")), fake.accept("A"));
    assert_eq!(health(&host).await, 0);

    host.signal(host.pid, Signal::TERM);
    let client = host.client().await;
    eventually(async || try_cell(&client, "").await.is_err_and(|error| error.to_string().contains("shutting down")))
        .await;
    assert_eq!(health(&host).await, 1);
    assert_has(http_get(&host.url, "/healthz").await, " 503");
    assert_eq!(host.run_turn(prompt("", "late")).await.err().unwrap().code(), Code::Unavailable);

    stream.answer(&call, "7").await;
    assert_eq!(stream.outcome().await.summary(), "COMPLETED 7");
    fake.say("A", "done");
    fake.end("A", "completed");
    assert_eq!(turn.unwrap().ending().await, "COMPLETED done");
    assert!(soon(host.process.wait()).await.unwrap().success());
}

#[tokio::test]
async fn work_that_outlasts_the_grace_period_is_told_why_it_ended() {
    let mut fake = Fake::start().await;
    let host = fake.host(&["--shutdown-grace=10ms"]).await;
    let session = host.session().await;
    let cell = parked(&session, "").await;
    let (turn, ()) = tokio::join!(host.run_turn(prompt("k", "hi")), fake.accept("A"));
    let (outcome, result, ()) = tokio::join!(cell.finish(), turn.unwrap().result(), host.stop());
    assert_has(format!("{:?}", outcome.unwrap().state), "the host is shutting down");
    assert_has(result.error.unwrap().message, "shut down");
}

#[tokio::test]
async fn keep_alives_free_the_session_of_a_peer_that_vanished() {
    let server = Server::start(&["--keep-alive=500ms", "--max-sessions=1"]).await;
    let (relay, (vanish, vanished)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), oneshot::channel());
    let (url, mut far) =
        (format!("http://{}", relay.local_addr().unwrap()), TcpStream::connect(server.address()).await.unwrap());
    let relayed = tokio::spawn(async move {
        let mut near = relay.accept().await.unwrap().0;
        tokio::select! {
            _ = copy_bidirectional(&mut near, &mut far) => {}
            _ = vanished => {}
        }
        (near, far)
    });
    let _session = Client::connect(&url).await.unwrap().session().open().await.unwrap();
    assert_has(try_cell(&server.client().await, "").await.unwrap_err(), "limit of 1");
    vanish.send(()).unwrap();
    let _silent_sockets = relayed.await.unwrap();
    eventually(async || try_cell(&server.client().await, "").await.is_ok()).await;
}

#[tokio::test]
async fn running_out_of_descriptors_refuses_cells_until_some_are_free() {
    let server = Server::start(&[]).await;
    let (session, mut cells) = (server.session().await, Vec::new());
    prlimit(Some(server.pid), Resource::Nofile, Rlimit { current: Some(48), maximum: Some(48) }).unwrap();
    let refusal = loop {
        match session.execute(Execute::new(PARK)).await {
            Ok(cell) => cells.push(cell),
            Err(refusal) => break refusal,
        }
    };
    assert_refused(refusal, cellhost::client::Code::RESOURCE_EXHAUSTED);
    assert!((10..48).contains(&cells.len()));
    join_all(cells.into_iter().map(|cell| cell.terminate())).await;
    eventually(async || session.execute(Execute::new("")).await.is_ok()).await;
}

#[tokio::test]
async fn a_burst_of_cancelled_calls_leaves_the_connection_up() {
    let server = Server::start(&[]).await;
    let channel = server.channel().await;
    let mut stream = Stream::open_on(channel.clone(), tonic::Request::new).await.unwrap();
    let service = CellServiceClient::new(channel);
    for _ in 0..4 {
        // The time limit is how a call is cancelled just after it was sent.
        let cancelled =
            async |_| tokio::time::timeout(Duration::from_millis(1), service.clone().run(run_request(PARK))).await;
        join_all((0..400).map(cancelled)).await;
    }
    stream.execute("text(1)", Default::default()).await;
    assert_eq!(stream.outcome().await.summary(), "COMPLETED 1");
}
