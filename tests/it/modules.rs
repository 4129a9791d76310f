//! The modules that an app supplies.

use cellhost::client::{Code, Describe, Resume, Run, State, Tool};
use serde_json::json;
use tokio::process::Command;

use crate::support::{Files, Server, assert_has, assert_refused, cellhost, finish, said, shop::Shop};

const MODULES: [(&str, &str); 4] = [
    ("math", "export let calls = 0; export const twice = (n) => (calls++, 2 * n), big = 9007199254740993"),
    ("@app/pay", "import { twice } from 'math'; export default (n) => tools.echo(twice(n))"),
    ("bundle", "export default { chunk: () => 'chunked' }"),
    ("broken", "\nexport const a = ;"),
];

#[tokio::test]
async fn a_script_imports_or_requires_a_module_in_any_usual_form() {
    let (server, shop) = (Server::start(&[]).await, Shop::default());
    let client = server.client().await;
    let session =
        MODULES.into_iter().fold(shop.session(&client), |session, (name, source)| session.module(name, source));
    let session = session.open().await.unwrap();
    let sound = [
        ("import pay from '@app/pay'; import { calls } from 'math'; return [await pay(2), calls]", "[4,1]"),
        ("import math, { calls } from 'math'; [calls, math.twice(1), require('math').calls]", "[0,2,1]"),
        (
            "import { chunk } from 'bundle'; import * as _ from 'bundle'; chunk() + _.chunk() + require('bundle').chunk()",
            "chunkedchunkedchunked",
        ),
        ("(await import('ma' + 'th')).twice(require('zlib').gzipSync.length)", "4"),
        ("try { require('absent') } catch { text('none') }", "none"),
    ];
    for (source, expected) in sound {
        assert_eq!(said(&session, source).await.lines().next(), Some(expected), "{source}");
    }
    assert_has(said(&session, "import { big } from 'math'; typeof big").await, "number");
    shop.take_calls();
    let caught = [
        ("await tools.echo(); require('fs')", "can import only @app/pay, broken, bundle, math, node:zlib"),
        ("import { absent } from 'bundle'; await tools.echo()", "has no export named absent"),
        ("import 'broken'; await tools.echo()", "broken:2"),
    ];
    shop.expect_caught(&session, &caught).await;

    let described = client.describe_tools(Describe::default().module("math", "")).await.unwrap();
    assert_has(described.description, "can import these modules: math.");
    for (name, source) in [("a b", String::new()), ("zlib", String::new()), ("vast", " ".repeat(17 << 20))] {
        assert_refused(client.run(Run::new("1").module(name, source)).await.unwrap_err(), Code::INVALID_ARGUMENT);
    }
}

#[tokio::test]
async fn a_pause_keeps_the_modules_that_its_script_names() {
    let source = "const n = await tools.echo(0); await require('@app/pay')(n)";
    let run = MODULES
        .into_iter()
        .fold(Run::new(source).tool(Tool::declared("echo")), |run, (name, source)| run.module(name, source));
    let mut progress = Server::start(&[]).await.client().await.run(run).await.unwrap();
    for (input, output) in [("0", 21), ("42", 7)] {
        let State::Pending(calls) = &progress.outcome.state else { panic!("{:?}", progress.outcome) };
        assert_eq!(calls[0].input_json.as_deref(), Some(input));
        let resume =
            Resume::new(progress.continuation.clone().unwrap()).output(&calls[0].invocation_id, &json!(output));
        progress = Server::start(&[]).await.client().await.resume(resume).await.unwrap();
    }
    assert_eq!(progress.outcome.text(), "7");
}

#[tokio::test]
async fn the_flag_gives_a_module_to_one_script_or_to_all_of_a_host() {
    let files = Files::new();
    let flag = format!(
        "--module=math={}",
        files.write("math.js", format!("\u{FEFF}{}\r\n", MODULES[0].1.split(", big").next().unwrap()))
    );
    let source = "require('math').twice(4)";
    assert_eq!(finish(cellhost().args(["run", &flag, "-"]), source).await.1, "8\n");
    assert_eq!(Server::start(&[&flag]).await.run(source).await.text(), "8");
    assert_has(finish(cellhost().args(["run", "--module=a=absent.js", "-"]), "").await.2, "reading absent.js");
}

#[tokio::test]
#[ignore = "needs esbuild and the packages in .ci"]
async fn lodash_decimal_js_and_a_temporal_polyfill_work_from_npm() {
    let (files, mut run) = (Files::new(), cellhost());
    run.args(["run", "-"]);
    for name in ["lodash", "decimal.js", "@js-temporal/polyfill"] {
        let mut esbuild = Command::new("esbuild");
        esbuild.args([name, "--bundle", "--format=esm"]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci"));
        let (status, bundle, log) = finish(&mut esbuild, "").await;
        assert_eq!(status, 0, "{log}");
        run.arg(format!("--module={name}={}", files.write(&name.replace('/', "-"), bundle)));
    }
    let source = "import _, { groupBy } from 'lodash';
        import { Temporal } from '@js-temporal/polyfill';
        const Decimal = require('decimal.js');
        text([groupBy([1, 2, 3], (n) => n % 2), _.camelCase('a b'), _([3, 1]).sortBy().value(), _.template('<%= a %>')({ a: 1 })]);
        text([new Decimal(0.1).plus(0.2), Decimal.sqrt(2).toFixed(19), new Decimal('9007199254740993').times(2)]);
        const night = Temporal.ZonedDateTime.from('2024-03-30T12:00[Europe/Amsterdam]');
        text([night.add({ days: 1 }), night.until(night.add({ days: 1 })).hours, Temporal.PlainDate.from('2024-01-31').add({ months: 1 })])";
    let (_, printed, log) = finish(&mut run, source).await;
    let expected = r#"[{"0":[2],"1":[1,3]},"aB",[1,3],"1"]
["0.3","1.4142135623730950488","18014398509481986"]
["2024-03-31T12:00:00+02:00[Europe/Amsterdam]",23,"2024-02-29"]
"#;
    assert_eq!(printed, expected, "{log}");
}
