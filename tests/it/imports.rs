//! What earlier releases stored or gave their callers to keep.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost::client::{Client, Progress, Resume, Run, RunState, Script, State, Tool};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    approvals::ECHOES,
    mcp::{host_of, listing},
    runs::{answer, assert_reason, calls},
    support::{BINARY, Files, Server, assert_has, cellhost, finish, mcp::FakeMcp, said, shop::Shop},
};

/// Each holds a cell that was suspended for an approval, after a result, a failure and an earlier approval.
const VERSION_2: &str = include_str!("../fixtures/continuation-v2.json");
const SEALED: &str = include_str!("../fixtures/sealed-v1.json");

struct Fixture(Value);

impl Fixture {
    fn of(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap())
    }

    fn get(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        STANDARD.decode(self.get("continuation")).unwrap()
    }

    fn approval(&self) -> Resume {
        Resume::new(self.bytes()).approve(self.get("invocation_id"))
    }

    fn records(&self) -> Vec<u8> {
        miniz_oxide::inflate::decompress_to_vec(&self.bytes()[12..]).unwrap()
    }

    #[track_caller]
    fn assert_ended(&self, progress: Progress) {
        assert_eq!((&*progress.outcome.text(), progress.outcome.state), (self.get("text"), State::Completed));
    }
}

/// Packs records as `docs/ledger.md` says, which is all that a forger needs.
fn pack(records: &[u8]) -> Vec<u8> {
    let packed = miniz_oxide::deflate::compress_to_vec(records, 1);
    [b"CHC\x02", &Sha256::digest(&packed)[..8], &packed].concat()
}

/// The fixture was paused under another zone and locale, after using every kind of record.
#[tokio::test]
async fn a_version_1_continuation_finishes_its_run() {
    let (fixture, files) = (Fixture::of(include_str!("../fixtures/continuation-v1.json")), Files::new());
    let servers = listing(&files, &json!({ "inner": { "command": BINARY, "args": ["mcp"] } }));
    let server = Server::start(&["--mcp-config", &servers]).await;
    let resume = Resume::new(fixture.bytes()).output(fixture.get("invocation_id"), &json!("last"));
    let finished = server.client().await.resume(resume).await.unwrap();
    assert_eq!(json!(finished.store), fixture.0["store"]);
    fixture.assert_ended(finished);
}

#[tokio::test]
async fn a_continuation_runs_once_even_after_its_run_is_gone() {
    for fixture in [VERSION_2, SEALED].map(Fixture::of) {
        let (fake, files) = (FakeMcp::start().await, Files::new());
        let key = files.write("key", format!("\u{FEFF}{}\r\n\r\n{}\r\n", "1".repeat(64), "ab".repeat(32)));
        let flags = ["--ask=writes", "--continuation-key-file", &key, "--ledger", &files.path("ledger")];
        let server = host_of(&fake, &flags).await;
        let client = server.client().await;
        let (first, racing) = tokio::join!(client.resume(fixture.approval()), client.resume(fixture.approval()));
        [first, racing, client.resume(fixture.approval()).await]
            .into_iter()
            .for_each(|each| fixture.assert_ended(each.unwrap()));

        client.delete_run(&client.list_runs(None, None).await.unwrap().runs[0].run_id).await.unwrap();
        assert_reason(client.resume(fixture.approval()).await, "UNKNOWN_PAUSE", "has been resumed before");
        assert_eq!(fake.count("tools/call"), 1);
    }
}

/// Each script would make other calls, or print other text, under any other rules.
#[tokio::test]
async fn a_continuation_replays_under_the_rules_that_it_recorded() {
    let server = Server::start(&[]).await;
    for fixtures in
        [include_str!("../fixtures/continuation-v2-rules.json"), include_str!("../fixtures/continuation-v3.json")]
    {
        for fixture in serde_json::from_str::<[Value; 2]>(fixtures).unwrap().map(Fixture) {
            let resume = Resume::new(fixture.bytes()).error(fixture.get("invocation_id"), "no");
            let outcome = server.client().await.resume(resume).await.unwrap().outcome;
            assert_eq!((outcome.text().lines().next(), outcome.state), (Some(fixture.get("text")), State::Completed));
        }
    }
}

#[tokio::test]
async fn a_packages_token_is_resumed_with_its_output_and_its_question() {
    let fixture = Fixture::of(include_str!("../fixtures/package-token-v1.json"));
    let server = Server::start(&[]).await;
    let refund =
        Tool::new("refund", |call| async move { Ok(json!(format!("refunded {}", call.input.unwrap()["amount"]))) });
    let session = server.client().await.session().tool(refund).open().await.unwrap();
    let token = Resume::new(fixture.get("token"));
    let asked = session.run(Script::resume(token.clone())).await.unwrap().paused.unwrap();
    assert_eq!(asked.calls[0].invocation_id, fixture.get("invocation_id"));
    let result = session.run(Script::resume(token.approve(fixture.get("invocation_id")))).await.unwrap();
    assert_eq!((&*result.text, &*session.export_store().await.unwrap()["k"]), (fixture.get("text"), "80"));
}

#[tokio::test]
async fn an_approval_that_was_written_into_a_continuation_is_asked_again() {
    let fixture = Fixture::of(VERSION_2);
    // A Release record for a call: approved for the rest of the cell, and either sent or still held.
    for still_held in [0, 1] {
        let (fake, files) = (FakeMcp::start().await, Files::new());
        let releases = (1..=9).flat_map(|call| [10, 0x6a, 8, 0x08, call, 0x10, 1, 0x18, 1, 0x20, still_held]);
        let forged = pack(&[fixture.records(), releases.collect()].concat());
        let server = host_of(&fake, &["--ask=writes", "--ledger", &files.path("ledger")]).await;
        let asked = server.client().await.resume(Resume::new(forged)).await.unwrap();
        assert_eq!((calls(&asked)[0].needs_approval, fake.count("tools/call")), (true, 0));
    }
}

#[tokio::test]
async fn a_bad_continuation_is_refused_and_loses_nothing() {
    let (fake, files, fixture) = (FakeMcp::start().await, Files::new(), Fixture::of(VERSION_2));
    let server =
        host_of(&fake, &["--ask=writes", "--continuation-key-file", &files.write("key", "ab".repeat(32))]).await;
    let (client, good, records) = (server.client().await, fixture.bytes(), fixture.records());
    let flipped = good.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 40)).collect();
    for (bad, reason, part) in [
        (STANDARD.encode(&good).into_bytes(), "BAD_CONTINUATION", "not one that cellhost made"),
        (flipped, "BAD_CONTINUATION", "checksum"),
        (good[..good.len() - 1].to_vec(), "BAD_CONTINUATION", "checksum"),
        ([b"CHC\x09", &good[4..]].concat(), "BAD_CONTINUATION", "version 9"),
        (b"cellhost1.e30".to_vec(), "BAD_CONTINUATION", "cut short"),
        (pack(&records[..records.len() - 1]), "BAD_CONTINUATION", "cannot be read"),
        (vec![0; (16 << 20) + 1], "LIMIT_EXCEEDED", "continuation limit of 16 MiB"),
        (pack(&vec![0; (64 << 20) + 1]), "LIMIT_EXCEEDED", "unpacked continuation limit of 64 MiB"),
        (pack(&[records.clone(), b"\x02\x12\0".repeat(600_000)].concat()), "LIMIT_EXCEEDED", "unpacked"),
    ] {
        assert_reason(client.resume(Resume::new(bad)).await, reason, part);
    }
    let sealed = Fixture::of(SEALED).bytes();
    for at in (0..sealed.len()).step_by(7) {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        client.resume(Resume::new(changed)).await.unwrap_err();
    }
    fixture.assert_ended(client.resume(fixture.approval()).await.unwrap());

    let mut changed = records.clone();
    let at = memchr::memmem::find(&records, b"await").unwrap();
    changed[at..at + 5].copy_from_slice(b"throw");
    let strict = host_of(&fake, &["--ledger", &files.path("other")]).await;
    assert_reason(strict.client().await.resume(Resume::new(pack(&changed))).await, "REPLAY_DIVERGED", "did not repeat");
}

#[tokio::test]
async fn a_seal_opens_only_for_its_caller_and_with_its_key() {
    let (files, sealed) = (Files::new(), Fixture::of(SEALED).approval());
    let (key, other_key) = (files.write("key", "ab".repeat(32)), files.write("other", "1".repeat(64)));
    let tokens = files.write("tokens", "bob b");
    for (flags, resume, part) in [
        (&["--continuation-key-file", &other_key][..], sealed.clone(), "a key that this host does not have"),
        (&["--continuation-key-file", &key, "--token-file", &tokens], sealed, "sealed for another caller"),
        (&["--continuation-key-file", &key, "--require-sealed"], Fixture::of(VERSION_2).approval(), "is not sealed"),
    ] {
        assert_reason(Server::start(flags).await.client_with("b").await.resume(resume).await, "BAD_CONTINUATION", part);
    }
}

#[tokio::test]
async fn a_version_1_ledger_gives_its_runs_back() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let ledger = files.write("first", include_bytes!("../fixtures/ledger-v1.sqlite"));
    let server = host_of(&fake, &["--ledger", &ledger, "--ask=writes"]).await;
    finish_waiting_run(&server.client().await).await;
    check_version_1_ledger(&files.write("second", include_bytes!("../fixtures/ledger-v1-ended.sqlite"))).await;
}

/// Its rows expire in a hundred years.
#[tokio::test]
async fn a_version_2_ledger_has_its_pause_its_session_and_its_lasting_approval() {
    let (files, handle) = (Files::new(), Fixture::of(include_str!("../fixtures/handle-v1.json")));
    let ledger = files.write("ledger", include_bytes!("../fixtures/ledger-v2.sqlite"));
    let server = Server::start(&["--ledger", &ledger]).await;
    let client = server.client().await;
    let approved = client.resume(handle.approval()).await.unwrap();
    assert_eq!(client.resume(answer(&approved, "refunded")).await.unwrap().outcome.text(), "refunded");
    let stored = client.run(Run::new("text([load('amount'), load('paid')])").session_id("ann")).await.unwrap();
    assert_eq!(stored.outcome.text(), r#"[80,"refunded"]"#);
    assert_eq!(client.get_run("ended").await.unwrap().outcome.text(), "stored");
    assert_has(finish(cellhost().args(["approvals", "--ledger", &ledger]), "").await.1, "fake/echo");
}

/// Its rows expire in a hundred years. Ann's script has mailed a and b, and failed. Bo's has mailed c and d and failed,
/// and his next one has imported a module, reused the call for c, read a long number, and paused.
#[tokio::test]
async fn a_version_3_ledger_has_its_finished_calls_and_its_pause_with_a_module() {
    let (files, shop) = (Files::new(), Shop::default());
    let server =
        Server::start(&["--ledger", &files.write("ledger", include_bytes!("../fixtures/ledger-v3.sqlite"))]).await;
    let client = server.client().await;
    let ann = shop.session(&client).session_id("ann").open().await.unwrap();
    said(&ann, "reuseFinishedCalls(); for (const to of 'abx') await tools.mail({to, body: 'Hi'})").await;
    assert_eq!(shop.take_calls(), [r#"mail {"to":"x","body":"Hi"}"#]);

    let bo = shop.session(&client).session_id("bo").can_approve().open().await.unwrap();
    let approval = Fixture::of(include_str!("../fixtures/ledger-v3-pause.json")).approval();
    assert_has(bo.run(Script::resume(approval)).await.unwrap().text, "9007199254740993\n[Note: 2 of 2 finished calls");
    assert_eq!(shop.take_calls(), [r#"pay {"id":9007199254740995}"#, r#"mail {"to":"e","body":"Hi"}"#]);
}

async fn finish_waiting_run(client: &Client) {
    let waiting = client.get_run("waiting").await.unwrap();
    let finished = client.resume(Resume::of_run("waiting").approve(&calls(&waiting)[0].invocation_id)).await.unwrap();
    assert_eq!((&*finished.outcome.text(), &*finished.store["k"]), ("before\nafter 2", "1"));
}

/// The ledger has a run in each state. The running one was cut off while it slept.
pub async fn check_version_1_ledger(ledger: &str) {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--ledger", ledger, "--ask=writes"]).await;
    let client = server.client().await;
    finish_waiting_run(&client).await;
    let finished = client.get_run("finished").await.unwrap();
    assert_eq!((&*finished.outcome.text(), json!(finished.store)), ("done", json!({ "given": "[1]", "k": "1" })));
    let failed = client.get_run("failed").await.unwrap().outcome;
    assert_has(
        format!("{} {:?}", failed.text(), failed.state),
        "so far Failed(CellError { kind: Exception, message: \"Error: broken",
    );

    assert_eq!(client.list_runs(Some(RunState::Running), None).await.unwrap().runs[0].run_id, "cut");
    assert_eq!(client.resume(Resume::of_run("cut")).await.unwrap().outcome.text(), "first\nsecond");
    assert_eq!(fake.count(ECHOES), 1);
}
