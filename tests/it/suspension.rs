//! Suspended cells and sealed continuations.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost::client::{Client, Execute, Observation, Resume, State, Tool};
use serde_json::{Value, json};

use crate::{
    approvals::ECHOES,
    mcp::host_of,
    runs::{calls, resume, run_of},
    support::{Files, Server, assert_has, mcp::FakeMcp},
};

#[tokio::test]
async fn a_suspended_cell_goes_on_in_another_session_or_as_a_run_and_repeats_no_call() {
    let fake = FakeMcp::start().await;
    let (first, second) = (host_of(&fake, &["--ask=fake/whoami"]).await, host_of(&fake, &["--ask=fake/whoami"]).await);
    let open = async |server: &Server| {
        let double = Tool::new("double", |call| async move { Ok(json!(2 * call.parse::<u64>()?)) });
        server.client().await.session().mcp_server("fake").can_approve().tool(double).open().await.unwrap()
    };
    let source = "let sum = 0; for (let n = 0; n < 20; n++) sum += (await tools.fake__echo({ n })).structuredContent.n;
        text('before'); await tools.fake__whoami(); store('sum', sum); text(await tools.double(sum))";
    let session = open(&first).await;
    let mut cell = session
        .execute(Execute::new(source).suspendable().observation(Observation::default().until_pending()))
        .await
        .unwrap();
    assert_eq!(cell.wait().await.unwrap().text(), "before");
    let suspended = cell.suspend().await.unwrap();
    let approval = Resume::new(suspended.continuation).approve(&suspended.calls[0].invocation_id);

    let session = open(&second).await;
    assert_eq!(
        session.resume(approval.clone(), Observation::default()).await.unwrap().finish().await.unwrap().text(),
        "380"
    );
    assert_eq!(session.export_store().await.unwrap()["sum"], "190");
    assert_eq!(calls(&second.client().await.resume(approval).await.unwrap())[0].input_json.as_deref(), Some("190"));
    assert_eq!(fake.count(ECHOES), 20);

    let mut plain = session.execute(Execute::new("await tools.fake__whoami()")).await.unwrap();
    assert_has(plain.suspend().await.unwrap_err(), "not executed as suspendable");
}

#[tokio::test]
async fn a_seal_hides_a_continuation_and_binds_it_to_its_caller_key_and_time() {
    let files = Files::new();
    let ([old, new], tokens) = (["1", "2"].map(|digit| digit.repeat(64)), files.write("tokens", "ann a\nbob b"));
    let host = async |name, keys: String, flag| {
        Server::start(&["--token-file", &tokens, "--continuation-key-file", &files.write(name, keys), flag]).await
    };
    let first = host("old", old.clone(), "--require-sealed").await;
    let ann = first.client_with("a").await;
    let paused = ann.run(run_of("text(await tools.t())")).await.unwrap();
    let answer = |bytes: Vec<u8>| Resume::new(bytes).output(&calls(&paused)[0].invocation_id, &json!(7));
    let sealed = paused.continuation.clone().unwrap();
    let refusal = async |client: &Client, resume| client.resume(resume).await.unwrap_err();

    assert_has(refusal(&first.client_with("b").await, answer(sealed.clone())).await, "sealed for another caller");
    for at in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        refusal(&ann, answer(changed)).await;
    }
    let rotated = host("both", format!("\u{FEFF}{new}\r\n\r\n{old}\r\n"), "--continuation-lifetime=1ms").await;
    let rotated = (rotated.client_with("a").await, rotated);
    assert_eq!(rotated.0.resume(answer(sealed)).await.unwrap().outcome.text(), "7");
    let brief = rotated.0.run(run_of("await tools.t()")).await.unwrap();
    assert_has(refusal(&ann, resume(&brief)).await, "a key that this host does not have");
    crate::support::eventually(async || {
        rotated.0.resume(resume(&brief)).await.is_err_and(|error| error.to_string().contains("expired"))
    })
    .await;

    let open = Server::start(&[]).await.client().await.run(run_of("await tools.t()")).await.unwrap();
    assert_has(refusal(&ann, resume(&open)).await, "is not sealed");
    rotated.0.resume(resume(&open)).await.unwrap();
}

/// Both hold a cell in edition 2 that was suspended for an approval, after a result, a failure and an earlier approval.
#[tokio::test]
async fn a_version_2_continuation_and_a_version_1_seal_finish_their_runs() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    for fixture in [include_str!("../fixtures/continuation-v2.json"), include_str!("../fixtures/sealed-v1.json")] {
        let fixture: Value = serde_json::from_str(fixture).unwrap();
        let server =
            host_of(&fake, &["--ask=writes", "--continuation-key-file", &files.write("key", "ab".repeat(32))]).await;
        let resume = Resume::new(STANDARD.decode(fixture["continuation"].as_str().unwrap()).unwrap());
        let finished =
            server.client().await.resume(resume.approve(fixture["invocation_id"].as_str().unwrap())).await.unwrap();
        assert_eq!(
            (finished.outcome.text(), finished.outcome.state),
            (fixture["text"].as_str().unwrap().into(), State::Completed)
        );
    }
}

/// Each script would make other calls, or print other text, under any other rules.
#[tokio::test]
async fn a_continuation_replays_under_the_rules_that_it_recorded() {
    let server = Server::start(&[]).await;
    for fixtures in
        [include_str!("../fixtures/continuation-v2-rules.json"), include_str!("../fixtures/continuation-v3.json")]
    {
        for fixture in serde_json::from_str::<[Value; 2]>(fixtures).unwrap() {
            let resume = Resume::new(STANDARD.decode(fixture["continuation"].as_str().unwrap()).unwrap());
            let resume = resume.error(fixture["invocation_id"].as_str().unwrap(), "no");
            let outcome = server.client().await.resume(resume).await.unwrap().outcome;
            assert_eq!((outcome.text().lines().next(), outcome.state), (fixture["text"].as_str(), State::Completed));
        }
    }
}
