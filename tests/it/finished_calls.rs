//! A corrected script reuses the calls that the failed one had finished.

use cellhost::client::{Resume, Run, Script, ScriptResult, Session, State};
use serde_json::json;

use crate::{
    mcp::listing,
    slips::open,
    support::{Files, Server, assert_has, default_ledger, mcp::FakeMcp, said, shop::Shop},
};

const OFFER: &str = "reuseFinishedCalls() as its first line";
const NONE_KEPT: &str = "has no finished calls to reuse";

fn mails(addresses: &str) -> String {
    format!("for (const to of '{addresses}'.split(' ')) await tools.mail({{to, body: 'Hi'}});")
}

/// The addresses that have been mailed since this was last asked.
fn mailed(shop: &Shop) -> String {
    let calls = shop.take_calls();
    Vec::from_iter(calls.iter().filter_map(|call| call.split_once(r#""to":""#)?.1.split('"').next())).join(" ")
}

#[tokio::test]
async fn each_finished_call_is_reused_once_in_any_order_and_further_failures_add_to_them() {
    let (_server, shop, session) = open().await;
    assert_has(said(&session, "reuseFinishedCalls()").await, NONE_KEPT);
    assert_has(said(&session, &mails("a b b x bounce")).await, OFFER);
    // Neither of these calls a tool.
    assert_has(said(&session, "reuseFinishedCalls(); oops(").await, "SyntaxError");
    assert_has(said(&session, "reuseFinishedCalls(); oops()").await, "ReferenceError");
    assert_has(said(&session, &format!("reuseFinishedCalls(); {}", mails("b c bounce"))).await, OFFER);
    assert_eq!(mailed(&shop), "a b b x bounce c bounce");

    let parallel = "reuseFinishedCalls(); (await Promise.all([...'dcbbba'].map(to => tools.mail({body: 'Hi', to})))).map(r => r.to).join('')";
    let outcome = said(&session, parallel).await;
    assert_eq!(mailed(&shop), "d b");
    assert_has(&outcome, "dcbbba\n[Note: 4 of 5 finished calls were reused");
    assert_has(&outcome, r#"- tools.mail({"to":"x","body":"Hi"})]"#);
    assert_has(said(&session, "reuseFinishedCalls()").await, NONE_KEPT);
}

#[tokio::test]
async fn reuse_is_never_automatic_and_an_unknown_outcome_stays_unknown() {
    let (server, shop, session) = open().await;
    said(&session, &mails("a bounce")).await;
    assert_has(
        said(&session, "await tools.mail({to: 'a', body: 'Hi'}); reuseFinishedCalls()").await,
        "before the script's first call",
    );
    assert_eq!(mailed(&shop), "a bounce a");

    assert_has(said(&session, "await tools.lose(1)").await, OFFER);
    let again = "reuseFinishedCalls(); await tools.lose(1).catch(error => [error.delivery, error.code])";
    assert_has(said(&session, again).await, r#"["unknown","OUTCOME_UNKNOWN"]"#);
    assert_eq!(shop.take_calls(), ["lose 1"]);

    said(&session, "await tools.user(); oops()").await;
    let stale = said(&session, "reuseFinishedCalls(); await tools.update({id: 1}); await tools.user()").await;
    assert_has(stale, "does not show this script's new writes");

    let too_large = said(&session, "for (const c of 'abc') await tools.echo(c.repeat(3 << 20)); oops()").await;
    assert!(too_large.contains("oops") && !too_large.contains(OFFER), "{too_large}");
    assert_has(said(&session, "reuseFinishedCalls()").await, "too many or too large");

    // No script can follow a run that has no session.
    let client = server.client().await;
    let paused =
        client.run(shop.tools().into_iter().fold(Run::new("await tools.echo(); oops()"), Run::tool)).await.unwrap();
    let State::Pending(calls) = paused.outcome.state else { panic!("{:?}", paused.outcome) };
    let failed = client
        .resume(Resume::new(paused.continuation.unwrap()).output(&calls[0].invocation_id, &json!(1)))
        .await
        .unwrap();
    assert!(
        matches!(&failed.outcome.state, State::Failed(error) if !error.message.contains(OFFER)),
        "{:?}",
        failed.outcome
    );
}

pub async fn reuse_on_other_hosts_and_across_a_pause(flags: &[&str]) {
    let shop = Shop::default();
    let on_new_host = async |name: &str| -> (Server, Session) {
        let server = Server::start(flags).await;
        let session = shop.session(&server.client().await).session_id(name).can_approve().open().await.unwrap();
        (server, session)
    };
    let run = async |name, script| {
        let (_server, session) = on_new_host(name).await;
        session.run(script).await.unwrap()
    };
    let approving = |result: ScriptResult| {
        let paused = result.paused.expect(&result.text);
        Script::resume(Resume::new(paused.continuation).approve(&paused.calls[0].invocation_id))
    };

    let paused = run("ann", Script::new(format!("await tools.pay({{id: 1}}); {}", mails("a b bounce")))).await;
    assert_has(run("ann", approving(paused)).await.text, OFFER);
    assert_has(run("bo", Script::new("reuseFinishedCalls()")).await.text, NONE_KEPT);
    let source = format!(
        "reuseFinishedCalls(); await tools.pay({{id: 1}}); {} await tools.pay({{id: 2}}); {}",
        mails("a"),
        mails("a b c")
    );
    let paused = run("ann", Script::new(source)).await;
    assert_has(run("ann", approving(paused)).await.text, "3 of 3 finished calls were reused");
    let calls = shop.take_calls().join("\n").replace(r#"mail {"to":""#, "").replace(r#"","body":"Hi"}"#, "");
    assert_eq!(Vec::from_iter(calls.lines()), [r#"pay {"id":1}"#, "a", "b", "bounce", r#"pay {"id":2}"#, "a", "c"]);
    assert_has(run("ann", Script::new("reuseFinishedCalls()")).await.text, NONE_KEPT);
}

#[tokio::test]
async fn a_named_session_keeps_its_finished_calls_in_the_ledger() {
    let (server, shop) = (Server::start(&[]).await, Shop::default());
    let session = shop.session(&server.client().await).session_id("reads").open().await.unwrap();
    assert!(!said(&session, "await tools.user(); oops()").await.contains(OFFER));
    assert!(!std::fs::exists(default_ledger()).unwrap());
    reuse_on_other_hosts_and_across_a_pause(&[]).await;
}

#[tokio::test]
async fn a_call_with_other_credentials_is_sent_again_and_a_reused_one_is_audited() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let entry =
        json!({ "url": fake.url, "headers": { "Authorization": "Bearer sesame", "X-User": "${credential:user}" } });
    let audit = files.path("audit");
    let server =
        Server::start(&["--mcp-config", &listing(&files, &json!({ "fake": entry })), "--audit-log", &audit]).await;
    for (user, start, sent) in [("ann", "", 1), ("ann", "reuseFinishedCalls();", 1), ("bo", "reuseFinishedCalls();", 2)]
    {
        let session = server.client().await.session().session_id("s").mcp_server("fake").credential("user", user);
        assert_has(
            said(&session.open().await.unwrap(), &format!("{start} await tools.fake__echo({{n: 1}}); oops()")).await,
            OFFER,
        );
        assert_eq!(fake.count("tools/call"), sent);
    }
    server.stop().await;
    assert_eq!(std::fs::read_to_string(audit).unwrap().matches(r#""outcome":"reused""#).count(), 1);
}
