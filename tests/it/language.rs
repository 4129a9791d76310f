//! What a script sees. Each row is a source and its text output, or `FAILED` and the start of its error.

use cellhost::client::{Content, Execute, ImageDetail, State, Tool};
use serde_json::json;

use crate::support::{Server, cellhost, said};

pub async fn check_on(server: &Server, rows: &[(&str, &str)]) {
    // One session, so that every row also runs in a process that the rows before it have used.
    let session = server.session().await;
    for &(source, expected) in rows {
        let outcome = session.execute(Execute::new(source)).await.unwrap().finish().await.unwrap();
        match (&outcome.state, expected.strip_prefix("FAILED ")) {
            (State::Failed(error), Some(start)) => assert!(error.message.starts_with(start), "{source}\n{error}"),
            (state, _) => assert_eq!((state, &*outcome.text()), (&State::Completed, expected), "{source}"),
        }
    }
}

pub async fn check(rows: &[(&str, &str)]) {
    check_on(&Server::start(&[]).await, rows).await;
}

#[tokio::test]
async fn values_become_text_and_json() {
    check(&[
        ("", ""),
        (
            "[1n, -0, null, Symbol(), new Map(), {b: [1], a: 'x'}].forEach(text)",
            "1\n0\nnull\nSymbol()\n{}\n{\"b\":[1],\"a\":\"x\"}",
        ),
        ("text('é\\ud83d' + '\0')", "é\u{FFFD}\0"),
        ("JSON.parse = JSON.stringify = null; store('k', {a: 1}); text(await tools.echo(load('k')))", r#"{"a":1}"#),
        ("tools.echo('\\ud83d')", "FAILED Error: failed to serialize JavaScript value: it holds a lone surrogate"),
        ("text(await tools.echo('\\\\ud83d [[[['))", "\\ud83d [[[["),
        ("let v = 0; for (let i = 0; i < 128; i++) v = [v]; store('k', v)", "FAILED Error: failed to serialize"),
        ("store('k')", "FAILED Error: Unable to store \"k\"."),
        ("notify(' ')", "FAILED Error: notify expects non-empty text"),
        (
            "text(ALL_TOOLS); text(Object.keys(tools))",
            "[{\"name\":\"echo\",\"description\":\"\"},{\"name\":\"fail\",\"description\":\"\"}]\n[\"echo\",\"fail\"]",
        ),
    ])
    .await;
}

#[tokio::test]
async fn long_strings_spreads_and_frozen_arrays_follow_the_standard_under_all_rules() {
    let server = Server::start(&[]).await;
    let source = "const wrong = [];
        for (const size of [1, 511, 512, 513, 8193, 70000]) {
            const x = 'x'.repeat(size), joined = ['Hi ', x].join(''), other = ['Ho ', x].join('');
            const facts = [
                'Hi ' + x == joined, joined == 'Hi ' + x, !('Hi ' + x != joined), 'Hi ' + x != other,
                'Hi ' + x === joined, 'Hi ' + x == Object(joined), new Set([joined]).has('Hi ' + x),
                ' '.repeat(size) + '7' == 7, Object.keys({ ...('Hi ' + x) }).length === size + 3,
            ];
            if (facts.includes(false)) wrong.push([size, facts.indexOf(false)]);
        }
        const { 0: first, ...rest } = 'abc';
        text([wrong, { ...'hi' }, rest]);
        for (const list of [[1, 2], [2, 1]]) try { Object.freeze(list).sort() } catch (error) { text(error.name) }";
    for edition in [0, 1] {
        let session = server.client().await.session().edition(edition).open().await.unwrap();
        let expected = concat!(r#"[[],{"0":"h","1":"i"},{"1":"b","2":"c"}]"#, "\nTypeError\nTypeError");
        assert_eq!(said(&session, source).await, expected);
    }
}

#[tokio::test]
async fn a_sparse_array_loses_every_element_beyond_its_new_length() {
    let source = "const a = []; a.kept = 1; for (let i = 0; i < 100; i++) a[1000 + 7 * i] = i;
        a.length = 1010; text(Object.keys(a).join())";
    check(&[(source, "1000,1007,kept")]).await;
}

#[tokio::test]
async fn timers_exits_and_imports_end_a_cell_as_they_should() {
    check(&[
        ("Promise.resolve().then(() => text('queued'))", "queued"),
        ("try { new Promise(() => exit()) } finally { text('never') }", ""),
        ("const t = setTimeout(() => text('no')); setTimeout(() => text('b'), 2); clearTimeout(t); text(t); await new Promise(r => setTimeout(r, 9))", "1\nb"),
        ("setTimeout(() => { throw 'late' }); await new Promise(() => {})", "FAILED late"),
        ("for await (const r of as_settled(new Map([['a', tools.echo(1)], ['b', 2]]))) text(r.index)", "b\na"),
        ("await stream_settled([tools.fail('no')], r => text(r.reason.message))", "no"),
        ("import 'fs'", "FAILED Unsupported import in exec: fs"),
        ("await import('cellhost:' + 'prelude.js')", "FAILED Error: Unsupported import in exec"),
    ])
    .await;
}

#[tokio::test]
async fn a_reused_process_keeps_nothing() {
    let spoil = "globalThis.left = Math.random(); store('r', left); (1).toLocaleString(); Array.prototype.at = 0; delete globalThis.text; tools.echo = undefined";
    let look =
        "text([typeof left, typeof [].at, typeof tools.echo, load('r') === Math.random(), (1e3).toLocaleString()])";
    let fresh = r#"["undefined","function","function",false,"1,000"]"#;
    check(&[(spoil, ""), (look, fresh), ("void new Uint8Array(9 << 20)", ""), (spoil, ""), (look, fresh)]).await;
}

#[tokio::test]
async fn errors_say_what_and_where() {
    check(&[
        ("\nlet = = 1", "FAILED SyntaxError: "),
        ("function f() {\n  null.x\n}\nf()", "FAILED TypeError: Cannot read properties of null (reading 'x')\n    at f (exec_main.mjs:2:"),
        ("\n\nawait tools.fail('denied')", "FAILED ToolError: denied\n    at exec_main.mjs:3:"),
        ("text(await tools.ehco({a: String(1)}))", "FAILED TypeError: tools.ehco is not a function. Did you mean tools.echo?"),
        ("const o = {a: [{}]}; try { text(o.a[0].b(1)) } catch (e) { text(e.message) }", "o.a[0].b is not a function"),
        ("class E extends Error { name = 'E' }; const e = new E('m'); e.message = 'n'; text(e.stack.split(' (')[0].split(':1:')[0])", "E: m\n    at exec_main.mjs"),
        ("text(Object.hasOwn(new Error(), 'stack')); const o = {}; Error.captureStackTrace(o); text(o.stack.slice(0, 9))", "true\nError\n   "),
        ("const depth = n => n && 1 + depth(n - 1); text(depth(10000))", "10000"),
        ("throw {stack: 'mine'}", "FAILED mine"),
    ])
    .await;
    let State::Failed(error) = Server::start(&[]).await.run("1;\n  let x = )").await.state else { panic!() };
    assert!(error.message.contains("at exec_main.mjs:2:11"), "{error}");
}

#[tokio::test]
async fn dates_and_numbers_read_as_on_v8() {
    check(&[
        ("text(String(new Date(0)))", "Thu Jan 01 1970 00:00:00 GMT+0000 (Coordinated Universal Time)"),
        ("text(['2001-02-03t04:05z', '3 Feb 2001 4:05 pm EST', '2/3/01', '0050-01-01', '2001-13-01'].map(s => new Date(s)).map(d => isNaN(d) ? null : d))",
         r#"["2001-02-03T04:05:00.000Z","2001-02-03T21:05:00.000Z","2001-02-03T00:00:00.000Z","0050-01-01T00:00:00.000Z",null]"#),
        ("class D extends Date {}; text([new D() instanceof Date, new D(5).getTime(), Math.cbrt(27)])", "[true,5,3]"),
        ("'ab'.replace(/(a)/, ''); text(RegExp.$1 + RegExp.rightContext)", "ab"),
        ("text(new Date(1e12).toLocaleString('de', {timeZone: 'Europe/Berlin'}))", "9.9.2001, 03:46:40"),
        ("text(new Date(1e12).toLocaleString('en-US', {dateStyle: 'full', timeStyle: 'long', timeZone: 'America/Chicago'}))",
         "Saturday, September 8, 2001 at 8:46:40 PM CDT"),
        ("text(new Date(1e12).toLocaleString('default', {month: 'short'}))", "Sep"),
        ("text((-0.5).toLocaleString('en', {style: 'currency', currency: 'EUR', currencySign: 'accounting'}))", "(€0.50)"),
        ("text([999999, 1250].map(new Intl.NumberFormat('en', {notation: 'compact'}).format))", r#"["1M","1.3K"]"#),
        ("text((2).toLocaleString('en', {style: 'unit', unit: 'megabyte-per-second'}))", "2 MB/s"),
        ("text(['b10', 'B2', 'ä'].sort((a, b) => a.localeCompare(b, 'de', {numeric: true})))", r#"["ä","B2","b10"]"#),
        ("text(new Intl.RelativeTimeFormat('fr').format(-2, 'weeks') + new Intl.ListFormat('es').format(['', 'a', 'i']))", "il y a 2 semaines, a e i"),
        ("text([...new Intl.Segmenter().segment('🇫🇷é')].length + new Intl.Locale('ja').maximize().region)", "2JP"),
        ("new Date().toLocaleString('en', {calendar: 'hebrew'})", "FAILED RangeError: the calendar hebrew is not supported"),
        ("new Date().toLocaleString('en', {timeZone: 'Mars/Base'})", "FAILED RangeError: Invalid time zone specified: Mars/Base"),
    ])
    .await;
}

#[tokio::test]
async fn the_default_locale_follows_the_servers() {
    let server = Server::spawn(cellhost().env("LC_ALL", "de_DE.UTF-8").args(["--listen", "grpc://127.0.0.1:0"])).await;
    check_on(&server, &[("text(1234.5.toLocaleString())", "1.234,5")]).await;
}

#[tokio::test]
async fn media_and_mcp_results_become_content() {
    let server = Server::start(&[]).await;
    let result = json!({ "content": [{ "type": "text", "text": "{\"n\": 1.0}" }], "structuredContent": { "n": 1 } });
    let mcp = Tool::new("get", move |_| std::future::ready(Ok(result.clone()))).namespace("mcp").mcp_results();
    let session = server.client().await.session().tool(mcp).open().await.unwrap();
    let source = "const r = await tools.mcp__get(); text(r); content(r.content);
        generatedImage({image_url: 'data:,i', detail: 'LOW', output_hint: 'hint'}); audio({type: 'audio', data: 'AA'});
        try { image('https://example.com/a.png') } catch (e) { text(e.message.slice(18, 30)) }";
    let outcome = session.execute(Execute::new(source)).await.unwrap().finish().await.unwrap();
    assert_eq!(outcome.text(), "{\"structuredContent\":{\"n\":1}}\n{\"n\": 1.0}\nhint\nremote image");
    assert!(matches!(&outcome.content[2], Content::Image { url, detail: ImageDetail::Low, .. } if url == "data:,i"));
    assert!(
        matches!(&outcome.content[4], Content::Audio { url, .. } if url == "data:application/octet-stream;base64,AA")
    );
}
