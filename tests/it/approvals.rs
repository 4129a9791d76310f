//! Rules and approvals.

use cellhost::client::{Decision, Execute, Observation, Progress, Resume, Run, State, Tool};
use serde_json::json;

use crate::{
    mcp::{host_of, listing, open},
    runs::{KEEP_NONE, calls, resume},
    support::{Files, Server, assert_has, cellhost, finish, mcp::FakeMcp, said},
};

pub const ECHOES: &str = r#""name":"echo""#;
const RULES: &str = "mcp_config = 'mcp.json'\nask = ['writes']\ndeny = ['fake/die', 'fake/typo']
[[rules]]\ntools = 'fake/ec*'\nwhen = 'input.n > 100'\nthen = 'deny'
[[rules]]\ntools = 'fake/echo'\nwhen = 'input.n < 50'\nthen = 'allow'
[[rules]]\ntools = 'fake/di*'\nthen = 'allow'";

#[tokio::test]
async fn the_first_rule_that_matches_decides_and_doubt_is_strict() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    listing(&files, &json!({ "fake": fake.stdio() }));
    let config = files.write("c.toml", RULES);
    let (server, mut log) = Server::start_logged(&["--config", &config]).await;
    let session = open(&server.client().await).await;
    for (call, expected) in [
        ("whoami()", "connection"),
        ("echo({ n: 49 })", "49"),
        ("echo({ n: 50 })", "cannot be asked"),
        ("echo({ n: 101 })", "rules deny"),
        ("echo({})", "rules deny"),
        ("die()", "not a function"),
    ] {
        assert_has(said(&session, &format!("text(await tools.fake__{call})")).await, expected);
    }
    assert_eq!(fake.count(ECHOES), 1);
    log.find("fake/typo").await;
    assert_has(log.find("c.toml:12").await, "comes before it");

    let report = finish(cellhost().args(["doctor", "--config", &config]), "").await.1;
    assert_has(
        report,
        "fake/echo: deny when input.n > 100 (c.toml:4), else allow when input.n < 50 (c.toml:8), else ask (--ask writes)",
    );
    let broken = files.write("c.toml", RULES.replace("input.n < 50", "input.n <"));
    assert_has(finish(cellhost().args(["serve", "--config", &broken]), "").await.2, "line 10: when: it is not CEL");
}

#[tokio::test]
async fn the_lists_of_the_flag_the_variable_and_the_file_add_up() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    listing(&files, &json!({ "fake": fake.stdio() }));
    let flags = ["doctor", "--config", &files.write("c.toml", RULES), "--deny=fake/hang"];
    let report = finish(cellhost().args(flags).env("CELLHOST_DENY", "fake/grow"), "").await.1;
    ["die", "hang", "grow"].iter().for_each(|tool| assert_has(&report, &format!("fake/{tool}: deny")));
}

#[tokio::test]
async fn an_approval_is_good_for_one_call_unless_it_covers_the_rest_of_the_cell() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--ask=writes"]).await;
    let session = server.client().await.session().mcp_server("fake").can_approve().open().await.unwrap();
    let source = "for (let n = 0; n < 5; n++) text(await tools.fake__echo({ n }).then(r => r.structuredContent.n, e => e.message))";
    let mut cell =
        session.execute(Execute::new(source).observation(Observation::default().until_pending())).await.unwrap();
    let mut printed = String::new();
    for (n, decision) in
        [Decision::Approve, Decision::Decline("not today".into()), Decision::ApproveRestOfCell].into_iter().enumerate()
    {
        let outcome = cell.wait().await.unwrap();
        let State::Pending(calls) = &outcome.state else { panic!("{outcome:?}") };
        assert!(calls[0].needs_approval && calls[0].input_json == Some(format!("{{\"n\":{n}}}")));
        printed += &outcome.text();
        cell.decide(&calls[0].invocation_id, decision).await.unwrap();
    }
    assert_eq!(cell.finish().await.unwrap().text(), "2\n3\n4");
    assert_has(printed, "declined: not today");
    assert_eq!(fake.count(ECHOES), 4);

    let session = server.client().await.session().mcp_server("fake").can_approve().open().await.unwrap();
    let failure = said(&session, "await tools.fake__whoami(); tools.fake__echo(); null.x").await;
    assert!(failure.contains("tools.fake__whoami(): succeeded") && !failure.contains("fake__echo"), "{failure}");
}

#[tokio::test]
async fn thinking_time_is_not_the_scripts_and_no_approval_passes_a_deny() {
    let fake = FakeMcp::start().await;
    let (asking, other) =
        (host_of(&fake, &["--ask=writes"]).await, host_of(&fake, &["--ask=writes", KEEP_NONE[0], KEEP_NONE[1]]).await);
    let source = "const timeout = new Promise(resolve => setTimeout(resolve, 1500, 'timed out'));
        text(await Promise.race([tools.fake__echo({ n: 1 }).then(() => 'paid', e => e.message), timeout]))";
    let pause = async || asking.client().await.run(Run::new(source).mcp_server("fake").can_approve()).await.unwrap();
    let (paused, denied) = (pause().await, pause().await);
    // The time itself is what is tested.
    tokio::time::sleep(std::time::Duration::from_millis(1600)).await;
    assert_eq!(calls(&other.client().await.resume(resume(&paused)).await.unwrap()), calls(&paused));

    let approval = resume(&denied).approve(&calls(&denied)[0].invocation_id);
    let denying = host_of(&fake, &["--deny=fake/echo"]).await;
    for server in [&denying, &asking] {
        assert_has(server.client().await.resume(approval.clone()).await.unwrap().outcome.text(), "rules deny");
    }
    assert_eq!(fake.count(ECHOES), 0);

    let approval = resume(&paused).approve(&calls(&paused)[0].invocation_id);
    for server in [&asking, &other] {
        assert_eq!(server.client().await.resume(approval.clone()).await.unwrap().outcome.text(), "paid");
    }
    assert_eq!(fake.count(ECHOES), 1);
}

#[tokio::test]
async fn an_mcp_error_waits_for_the_approved_call_beside_it() {
    let pay = Tool::declared("pay").mcp_results().ask();
    let run = Run::new("await Promise.all([1, 2].map(n => tools.pay(n)))").tool(pay).can_approve();
    let resume = async |resume| Server::start(&[]).await.client().await.resume(resume).await.unwrap();
    let from = |progress: &Progress| Resume::new(progress.continuation.clone().unwrap());
    let asked = Server::start(&[]).await.client().await.run(run).await.unwrap();
    let [one, other] = [0, 1].map(|place| calls(&asked)[place].invocation_id.clone());
    let approved = resume(from(&asked).approve(&one).approve(&other)).await;
    let failed = resume(from(&approved).output(&one, &json!({ "isError": true, "content": [] }))).await;
    assert_eq!(calls(&failed)[0].invocation_id, other);
    let ended = resume(from(&failed).output(&other, &json!({ "content": [] }))).await;
    assert_has(format!("{:?}", ended.outcome.state), "tools.pay(2): succeeded");
}
