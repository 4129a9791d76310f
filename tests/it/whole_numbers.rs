//! Whole numbers stay exact from one call to the next.

use serde_json::json;

use crate::{
    mcp::listing,
    slips::open,
    support::{Files, Server, assert_has, cellhost, eventually, finish, mcp::FakeMcp, said},
};

const HUGE: &str = "123456789012345678901234567891";

#[tokio::test]
async fn an_id_keeps_its_digits_through_results_the_store_json_and_literals() {
    let (_server, shop, session) = open().await;
    let same = r#"{"id":9007199254740993}"#;
    let sound = [
        ("await tools.remove({id: (await tools.find()).id})", same),
        (
            "store('k', await tools.find()); load('k')",
            r#"{"id":9007199254740993,"huge":-123456789012345678901234567890}"#,
        ),
        ("await tools.remove(JSON.parse(JSON.stringify({id: load('k').id}, null, '\t'), (key, value) => value))", same),
        ("await tools.remove({id: 9007199254740993})", same),
        ("const id: number = 9007199254740993; await tools.remove({id})", same),
        (
            "const {id} = await tools.find(); console.log(id === 9007199254740993, new Set([id]).has(id), `#${id}`, [id])",
            "true true #9007199254740993 [ 9007199254740993 ]",
        ),
        ("YAML.stringify(YAML.parse('id: 9007199254740993'))", "id: 9007199254740993\n"),
    ];
    shop.expect_exactly(&session, &sound).await;
    let refused = "const id = Number((await tools.find()).id); await tools.remove({id})";
    shop.expect_caught(&session, &[(refused, "input.id is the Number 9007199254740992, which is past")]).await;
    assert_has(said(&session, "await tools.echo(Number((await tools.find()).id))").await, "may have lost digits");
}

#[tokio::test]
async fn nanosecond_timestamps_sort_subtract_and_scale() {
    let (_server, shop, session) = open().await;
    for (expression, value) in [
        ("[b, a].sort((x, y) => x - y)", "[1700000000000000001,1700000001500000001]"),
        ("[b - a, typeof (b - a), (b - a) / 1e9, ((b - a) / 1e6).toFixed(1)]", r#"[1500000000,"number",1.5,"1500.0"]"#),
        ("[a + 1, a - 2, 2 * a, a % 1000]", "[1700000000000000002,1699999999999999999,3400000000000000002,1]"),
        (
            "[new Date(a / 1e6).toISOString(), Math.floor(b / 1e9), Math.max(a, b) > a]",
            r#"["2023-11-14T22:13:20.000Z",1700000001,true]"#,
        ),
        (
            "[[a, b].reduce((sum, t) => sum + t, 0), (a * 3) / (a * 2), Number.isInteger(a)]",
            "[3400000001500000002,1.5,true]",
        ),
        ("[Math.max(a, a + 9, 0) - Math.min(a + 2, a), Math.max(1, 2.5)]", "[9,2.5]"),
        ("await tools.remove({id: Date.UTC(2024, 0, 1, 0, 0, 0, 123) * 1e6})", r#"{"id":1704067200123000000}"#),
        ("[7n / 2n, a / 1000000n, a.toExponential(1)]", r#"[3,1700000000000,"1.7e+18"]"#),
    ] {
        let source = format!("const [a, b] = JSON.parse('[1700000000000000001, 1700000001500000001]'); {expression}");
        shop.expect_exactly(&session, &[(&source, value)]).await;
    }
}

#[tokio::test]
async fn a_server_a_rule_the_audit_log_and_a_command_get_every_digit() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let rule = "[[rules]]\ntools = 'fake/echo'\nwhen = 'input.n == 9007199254740993'\nthen = 'deny'";
    let (servers, config, audit) =
        (listing(&files, &json!({ "fake": fake.stdio() })), files.write("c.toml", rule), files.path("audit"));
    let server =
        Server::start(&["--mcp-config", &servers, "--config", &config, "--audit-log", &audit, "--audit-inputs"]).await;
    let session = server.client().await.session().mcp_server("fake").open().await.unwrap();
    let echo = async |n: &str| said(&session, &format!("(await tools.fake__echo({{n: {n}}})).data.n")).await;
    assert_has(echo("9007199254740993").await, "rules deny");
    for allowed in ["9007199254740992", "18446744073709551615"] {
        assert_eq!(echo(allowed).await, allowed);
    }
    echo(HUGE).await;
    eventually(async || std::fs::read_to_string(&audit).unwrap().contains(HUGE)).await;

    let printed = finish(cellhost().args(["run", "--tool=cat=cat", "-"]), format!("await tools.cat([{HUGE}])")).await.1;
    assert_eq!(printed, format!("[{HUGE}]\n"));
}
