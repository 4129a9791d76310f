//! A model's slip is refused before it does harm, or gets a note. The correct script beside it runs as it is.

use cellhost::client::{Run, Session, State};

use crate::support::{Server, assert_has, said, shop::Shop};

pub async fn open() -> (Server, Shop, Session) {
    let (server, shop) = (Server::start(&[]).await, Shop::default());
    let session = shop.session(&server.client().await).open().await.unwrap();
    (server, shop, session)
}

#[tokio::test]
async fn a_value_that_json_would_change_is_not_sent() {
    let (_server, shop, session) = open().await;
    let caught = [
        ("await tools.echo({a: [Number('C-5')]})", "input.a[0] is NaN, which JSON would turn into null"),
        ("await tools.echo({a: Math.max()})", "input.a is -Infinity"),
        ("await tools.echo({'a b': new Date('soon')})", r#"input["a b"] is an invalid Date"#),
        ("await tools.echo(NaN).catch(error => error.delivery)", "not_sent"),
        (
            "await tools.upload({rest: Uint8Array.of(1)})",
            "input.rest is a Uint8Array, and the schema does not ask for base64",
        ),
        ("await tools.echo([Buffer.from('a')])", "input[0] is a Buffer"),
        ("await tools.echo(new Float32Array(1))", "input is a Float32Array"),
        ("await tools.echo({a: new Map(), b: NaN})", "JSON cannot hold a Map"),
        ("const a = {b: NaN}; a.a = a; await tools.echo(a)", "circular"),
        ("store('k', Uint8Array.of(1))", "JSON cannot hold bytes"),
        ("store('k', {mean: 0 / 0})", "[Note: The script wrote NaN"),
    ];
    shop.expect_caught(&session, &caught).await;
    let sound = [
        ("await tools.upload({file: Uint8Array.of(251, 255)})", r#"{"file":"+/8="}"#),
        (
            "await tools.upload({file: Buffer.from('hi'), rest: [new Date(0), {0: 1}, () => 1]})",
            r#"{"file":"aGk=","rest":["1970-01-01T00:00:00.000Z",{"0":1},null]}"#,
        ),
        ("(await tools.upload({file: new ArrayBuffer(6e6)})).file.length", "8000000"),
    ];
    shop.expect_exactly(&session, &sound).await;
}

#[tokio::test]
async fn an_undeclared_key_is_refused_unless_it_came_from_a_result() {
    let (server, shop, session) = open().await;
    let caught = [
        ("await tools.edit({dry_run: true})", "input.dry_run is not declared (did you mean dryRun?)"),
        ("const edits = [{old: 'a', neu: 'b'}]; await tools.edit({edits})", "input.edits[0].neu is not declared"),
        ("const input = {}; input.simulate = true; await tools.edit(input)", "nearest first: "),
        ("await tools.edit(JSON.parse('{\"dryrun\": true}'))", "did you mean dryRun?"),
        (
            "const user = await tools.user(); try { await tools.update({id: 1, etag: user.etag}) } catch (e) { text(e.message) }",
            "input.etag is not declared",
        ),
    ];
    shop.expect_caught(&session, &caught).await;
    let spread = "const got = await tools.user(); text({etag: 1}); await tools.update({...got, name: 'Bo'}).then(text)";
    shop.expect_exactly(&session, &[(spread, "{\"etag\":1}\n{\"id\":1,\"name\":\"Bo\",\"etag\":\"x\"}")]).await;

    let client = server.client().await;
    let unchecked = shop.session(&client).skip_input_validation().open().await.unwrap();
    shop.expect_exactly(&unchecked, &[("await tools.move({dry_run: 1})", r#"{"dry_run":1}"#)]).await;

    let run =
        Run::new("await tools.pay(load('user'))").run_id("r").store([("user".into(), r#"{"id":1,"etag":2}"#.into())]);
    let paused = client.run(shop.tools().into_iter().fold(run, Run::tool)).await.unwrap();
    for progress in [paused, client.get_run("r").await.unwrap()] {
        let State::Pending(calls) = progress.outcome.state else { panic!("{:?}", progress.outcome) };
        assert_eq!(calls[0].undeclared_keys, ["input.etag"]);
    }
}

#[tokio::test]
async fn a_promise_is_not_taken_for_true() {
    let (_server, shop, session) = open().await;
    for method in ["filter", "find", "findIndex", "findLast", "some", "every", "sort", "toSorted", "values().some"] {
        let source = format!("const isStale = async () => false; [1, 2].{method}(isStale); await tools.echo()");
        shop.expect_caught(&session, &[(&source, "The callback returned a Promise")]).await;
    }
    for test in ["if (X) {}", "X ? 1 : 2", "while (X) {}", "const a = !X", "if (1 && (X)) {}", "X && text(1)"] {
        for callee in ["tools.user", "isStale"] {
            let source = format!(
                "async function isStale() {{}} await tools.echo(); {}",
                test.replace('X', &format!("{callee}()"))
            );
            shop.expect_caught(&session, &[(&source, "as a condition is always true")]).await;
        }
    }
    let sound = [
        ("const cache = {}; if (!cache[1]) cache[1] = tools.echo(5); await cache[1]", "5"),
        ("await Promise.all([false && tools.echo(1), tools.echo(2)].filter(call => call))", "[2]"),
        ("const known = null; await (known || tools.echo(3))", "3"),
    ];
    shop.expect_exactly(&session, &sound).await;
}

#[tokio::test]
async fn what_is_literal_is_checked_before_anything_runs() {
    let (_server, shop, session) = open().await;
    for (call, problem) in [
        ("tools.move({from: 'NYC', n: 5})", r#"input.from: "NYC" is not one of"#),
        ("tools.move({from: 'NYC', n: count()})", "input.from"),
        ("tools.move({...rest, n: '5'})", "input.n"),
        ("tools.move({from: place})", "input.n is required"),
        ("tools.move({from: place, n: `${n}`})", "input.n"),
        ("tools.move()", "input.from is required"),
        ("tools.edit({edits: [{old: 1}, ...more]})", "input.edits[0].old"),
        ("tools.edit({...rest, dry_run})", "did you mean dryRun?"),
        ("import('fs')", "Unsupported import in exec: fs"),
        ("require('lodash')", "A script can import only node:zlib"),
    ] {
        for shape in [
            "await X",
            "async function main() { await X } main().catch(text)",
            "const r = await X; try { text(r) } catch {}",
        ] {
            let source = format!("await tools.move({{from: 'ams', n: -5}});\n{}", shape.replace('X', call));
            shop.expect_caught(&session, &[(&source, problem), (&source, "Nothing was run.\n    at exec_main.mjs:2:")])
                .await;
        }
    }
    for guard in [
        "try { await X } catch {}",
        "await X.then(text).catch(() => {})",
        "await Promise.allSettled([1].map(() => X))",
        "await Promise.any([X, 1])",
        "const calls = []; calls.push(X); await Promise.allSettled(calls)",
        "const go = () => X, again = () => go(); try { await again() } catch {}",
        "async function quietly(work) { try { await work() } catch {} } await quietly(() => X)",
        "await Promise.all([X].map(call => call.catch(() => {})))",
        "const safely = call => call.catch(() => {}); await Promise.all([X].map(safely))",
        "for (const [name, call] of [['a', () => X]]) try { await call() } catch {}",
        "if (!tools.move) await X",
    ] {
        let source = format!("{}; text('ran')", guard.replace('X', "tools.move({from: 'NYC'})"));
        assert_eq!(said(&session, &source).await.lines().next(), Some("ran"), "{source}");
    }
    let sound =
        "const rest = {from: 'nyc', n: 1}; await tools.move({from: 'NYC', ...rest}); await tools.move({...rest})";
    shop.expect_exactly(&session, &[(sound, r#"{"from":"nyc","n":1}"#)]).await;
}

#[tokio::test]
async fn a_wrong_guess_at_a_result_gets_a_note_with_its_fields() {
    let (_server, shop, session) = open().await;
    let caught = [
        ("text((await tools.orders()).nextCursor ?? 0)", "`result.nextCursor` (did you mean next_cursor?)"),
        ("text(((await tools.orders()).orders ?? []).length)", "The fields there are: items, next_cursor, by_id."),
        ("text((await tools.orders()).items.filter(o => o.late).length)", "`result.items[…].late`"),
        ("const {'full name': name} = await tools.user(); text(1)", "The fields there are: id, name, etag, nickname."),
        ("text((await tools.orders()).by_id.a['count'] ?? 0)", "count`"),
        ("text((await tools.list()).rows?.length ?? 0)", "Its JSON is in `result.data`"),
        ("text((await tools.list()).data.items ?? 0)", "The fields there are: rows."),
        ("text(JSON.parse((await tools.list()).content[0].text).rows[0].key ?? 0)", "`data.rows[…].key`"),
        ("text(CSV.parse('Total\\n1')[0].total ?? 0)", "did you mean Total?"),
        ("const page = tools.orders(); text(page.items ?? 0); await page", "`.items` of a Promise"),
    ];
    shop.expect_caught(&session, &caught).await;
    let sound = [
        ("(await tools.orders()).items.filter(o => o.gift).length", "1"),
        ("(await tools.user()).nickname ?? 'none'", "none"),
        ("const page = await tools.orders(), key = ['z'][0]; page.by_id[key] ?? page.error ?? 0", "0"),
        ("const page = await tools.orders(); (page.orders ?? page.items).length", "2"),
        ("const user = await tools.user(); user.seen = (user.seen ?? 0) + 1", "1"),
        ("const r = await tools.list(); (r.structuredContent ?? JSON.parse(r.content[0].text)).rows.length", "1"),
        ("Object.getPrototypeOf(await tools.user()) === Object.prototype", "true"),
    ];
    shop.expect_exactly(&session, &sound).await;
}

#[tokio::test]
async fn text_made_of_nothing_is_not_sent_to_a_tool_that_writes() {
    let (_server, shop, session) = open().await;
    let mail =
        |body: &str| format!("const user = await tools.user(); (await tools.mail({{to: 'a', body: {body}}})).body");
    for (body, origin) in [
        ("`Hi ${user.nickname}`", r#"input.body has the text "Hi undefined", made from the field "nickname""#),
        ("'Hi ' + user.address?.city + '!'", r#""Hi undefined!", made from the field "address""#),
        ("['a', `b ${user.first}`].join('\\n')", "convert the value with String(value)"),
        ("JSON.stringify({text: `\"${user.first}\"`})", "made from the field"),
        ("`You owe ${(user.id * user.rate).toFixed(2)}`", "made from NaN"),
        ("`You owe ${(0 / 0).toLocaleString('en-US', {style: 'currency', currency: 'USD'})}`", "made from NaN"),
        ("`For ${user}`", "made from an object"),
        ("`For ${tools.user()}`", "an await is missing"),
    ] {
        shop.expect_caught(&session, &[(&mail(body), origin)]).await;
    }
    for (body, sent) in [
        ("`Hi ${String(user.nickname)}`", "Hi undefined"),
        ("(`Hi ${user.nickname}`, 'x is undefined, NaN or [object]')", "x is undefined, NaN or [object]"),
        ("`It is ${typeof user.nickname}`", "It is undefined"),
    ] {
        shop.expect_exactly(&session, &[(&mail(body), sent)]).await;
    }
    let noted = [
        (
            "await tools.orders({customer: `c${0 / 0}`}); 1",
            "1\n[Note: In a call to tools.orders, input.customer has the text \"cNaN\"",
        ),
        ("text([1, +'x'].join())", "[Note: The script printed NaN"),
        ("console.log({mean: 0 / 0})", "[Note: The script printed NaN"),
        ("text({mean: 0 / 0})", "where it became null"),
    ];
    shop.expect_caught(&session, &noted).await;
}

#[tokio::test]
async fn an_mcp_result_has_its_json_as_data_and_prints_once() {
    let (_server, shop, session) = open().await;
    let sound = [
        (
            "const r = await tools.list(); [r.data.rows[0].id, r.data === r.data, Object.keys(r)]",
            r#"[9007199254740993,true,["content"]]"#,
        ),
        (
            "const r = await tools.read(); text(r); text(r.data)",
            "{\"structuredContent\":{\"content\":\"a\\nb\"}}\n{\"content\":\"a\\nb\"}",
        ),
    ];
    shop.expect_exactly(&session, &sound).await;
    assert_has(
        said(&session, "(await tools.list()).rows.length").await,
        "its `.data` the shape {rows: [{id: bigint}]}",
    );
}

#[tokio::test]
async fn a_source_is_repaired_or_its_language_is_named() {
    let (_server, shop, session) = open().await;
    let sound =
        [(r#"// Sum\nconst a = \"1\\n2\";\ntext(a.split(\"\\n\"))"#, r#"["1","2"]"#), (r"```js\ntext(1)\n```", "1")];
    shop.expect_exactly(&session, &sound).await;
    let caught = [
        ("for user in await tools.user():\n    print(user)", "this is Python"),
        ("import json\nx = 1", "this is Python"),
        ("sent = await tools.echo({\"a\": 1})\nprint(sent)", "this is Python"),
        ("const a = True", "this is Python"),
        ("new Blob([])", "no such web API"),
        ("new Response('')", "no such web API"),
    ];
    shop.expect_caught(&session, &caught).await;
}

#[tokio::test]
async fn codexs_rules_have_none_of_this() {
    let (server, shop) = (Server::start(&[]).await, Shop::default());
    let session = shop.session(&server.client().await).edition(1).open().await.unwrap();
    let rows = [
        ("text(await tools.edit({dry_run: NaN, a: `${{}}`}))", r#"{"dry_run":null,"a":"[object Object]"}"#),
        (
            "text([[1].filter(async () => false), typeof CSV, (await tools.list()).data, (await tools.user()).x])",
            r#"[[1],"undefined",null,null]"#,
        ),
        ("try { 1n + 1 } catch (error) { text([error.name, 1n.toFixed]) }", r#"["TypeError",null]"#),
    ];
    shop.expect_exactly(&session, &rows).await;
}
