//! Cells that are suspended on request.

use cellhost::client::{Execute, Observation, Resume, Tool};
use serde_json::json;

use crate::{
    approvals::ECHOES,
    mcp::host_of,
    support::{Server, assert_has, mcp::FakeMcp},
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
    let again = session.resume(approval.clone(), Observation::default()).await.unwrap().finish().await.unwrap();
    let as_a_run = first.client().await.resume(approval).await.unwrap();
    assert_eq!([again.text(), as_a_run.outcome.text(), as_a_run.store["sum"].clone()], ["380", "380", "190"]);
    assert_eq!((fake.count(ECHOES), fake.count(r#""name":"whoami""#)), (20, 1));

    let mut plain = session.execute(Execute::new("await tools.fake__whoami()")).await.unwrap();
    assert_has(plain.suspend().await.unwrap_err(), "not executed as suspendable");
}
