//! The rules for scripts: work is done or reported, and output is bounded.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use cellhost::client::{
    Code, Content, Describe, Execute, Limits, Observation, Session, SessionBuilder, State, Tool, ToolFailure,
};
use serde_json::json;

use crate::{
    code_mode::Lease,
    runs::{KEEP_NONE, calls, resume, run_of},
    support::{Server, assert_has, assert_refused, cellhost, finish, said, soon, try_outcome},
};

async fn builder(server: &Server) -> SessionBuilder {
    let echo = Tool::new("echo", |call| async { Ok(call.input.unwrap_or_default()) });
    let mcp = Tool::new("mcp", |call| async { Ok(call.input.unwrap_or_default()) }).mcp_results();
    let fail = Tool::new("fail", |_| async { Err(ToolFailure::new("too fast").with("retryAfter", 30).into()) });
    let hang = Tool::new("hang", |call| async move {
        call.cancellation.cancelled().await;
        Ok(json!(null))
    });
    [echo, mcp, fail, hang].into_iter().fold(server.client().await.session(), SessionBuilder::tool)
}

async fn open(server: &Server) -> Session {
    builder(server).await.open().await.unwrap()
}

#[tokio::test]
async fn work_that_a_statement_starts_is_finished() {
    let server = Server::start(&[]).await;
    let session = open(&server).await;
    let main = "async function main() { text(await tools.echo(7)) }";
    for source in [
        &format!("{main}\nmain()"),
        &format!("{main}\nvoid main()"),
        &format!("{main}\nmain().catch(console.error)\nconst later = 1"),
        &format!("{main}\nif (true) {{ main() }}"),
        &format!("{main}\nexport default main"),
        &format!("export default {main}"),
        &format!("{main}\nexport {{ main as default }}"),
        &format!("{main}\nexport {{ main }}"),
        &format!("{main}\nif (import.meta.main) await main()"),
        &format!("export default {main}\nif (import.meta.main) await main()"),
        &format!("{main}\nexport default main\nawait main()"),
        &format!("{main}\nexport {{ main as default }}\ntry {{ await main() }} finally {{}}"),
        &format!("const main = [{main}][0]\nexport default main\nawait main()"),
        "class K {}; export { K as default }; text(7) // list.filter(async n => n)",
        main,
        "async function job() { text(await tools.echo(7)) }\nexport default job\njob.name; typeof job",
        "[7].forEach(text)",
        "let t; t = new Promise((_, no) => setTimeout(no, 1e9)); t.catch(() => {}); text(await Promise.race([tools.echo(7), t]))",
        "(async () => { text(await tools.echo(7)) })()",
        "async () => await tools.echo(7)",
        "async function () { return await tools.echo(7) }",
        "tools.echo(7).then(text)",
        "const n = await tools.echo(3); n + 4",
        "text(7); 8",
        "text(new Set<number>([1, 2, 3, 4, 5, 6, 7]).size)",
        "await Promise.race([tools.echo(7), new Promise((_, reject) => setTimeout(reject, 1e9))])",
        "await new Promise(resolve => setTimeout(resolve, 1, 7))",
        "if (tools.absent) await tools.absent(); text(7)",
        "const late = Promise.reject(7); await tools.echo(); await late.catch(text)",
    ] {
        assert_eq!(said(&session, source).await, "7", "{source}");
    }
}

#[tokio::test]
async fn work_that_is_lost_is_reported() {
    let server = Server::start(&[]).await;
    let session = open(&server).await;
    for (source, parts) in [
        ("[1, 2].forEach(async n => text(await tools.hang(n)))", &["tools.hang (2)", "must await"][..]),
        ("const lost = tools.fail(); await tools.echo(); await tools.echo()", &["ToolError: too fast"]),
        ("text([1, 2].filter(async n => n > 1))", &["The callback returned a Promise"]),
        ("async function main() { await tools.echo() }; text('starting')", &["main was never called"]),
        (
            "[1].forEach(async () => { await new Promise(go => setTimeout(go, 1e6)); await Promise.race([]) })",
            &["before a timer fired"],
        ),
        (
            "async function job() { await tools.echo() }; export default job; const later = [job]",
            &["job was never called"],
        ),
        ("async function refund(order) { await tools.echo(order) }", &["refund was never called"]),
        ("await Promise.all([1, 2].map(n => () => tools.echo(n)))", &["made a function and did not call it"]),
        ("async () => { await tools.echo() }; text(1)", &["made a function and did not call it"]),
        ("await tools.echo({ ids: new Set([1]).values() })", &["spread it into an array"]),
        ("text((await tools.echo({ n: 1 })).structuredContent)", &["undefined\n[Note: ", "plain value"]),
        ("text(Number('9007199254740993'))", &["9007199254740993 has too many digits"]),
        (
            "const rows = []; [1].forEach(async n => rows.push(await tools.echo(n))); const sent = [...rows]; while (!rows.length) await tools.echo(sent)",
            &["forEach does not wait"],
        ),
        ("export default { async run() { await tools.echo() } }", &["made a function and did not call it"]),
        ("throw { status: 500 }", &[r#"Uncaught {"status":500}"#]),
        ("await Promise.any([tools.fail()])", &["AggregateError", "Caused by: ToolError: too fast"]),
        ("text(JSON.stringify(await Promise.allSettled([tools.fail()])))", &[r#""message":"too fast""#]),
        ("await tools.hang(1, AbortSignal.timeout(1))", &["TimeoutError"]),
        ("await tools.echo(1, { timeout: 5 })", &["no timeout option"]),
        ("const o = {}; new o.F('a'.trim())", &["o.F is not a constructor"]),
        ("setTimeout(() => text(1), 1e6)", &["before a timer fired"]),
        ("text([{ a: tools.echo() }])", &["an await is missing"]),
        ("text({ error: new RangeError('far') })", &[r#"{"name":"RangeError","message":"far"}"#]),
        ("await tools.echo({ a: tools.echo() })", &["an await is missing"]),
        (
            "const found = await tools.echo({ items: [{ id: 1 }, { id: 2 }] }); found.rows.map(text)",
            &["tools.echo({\"items\"", "succeeded", "{items: [{id: number}, …2 items]}"],
        ),
        ("const text = await tools.echo('a'); text(text)", &["Rename the variable"]),
        ("await echo(1)", &["await tools.echo(input)"]),
        ("tools.echo([1]).map(text)", &["an await may be missing"]),
        ("import fs from 'fs'", &["can import only node:zlib"]),
        ("document.body", &["new DOMParser()"]),
        ("Temporal.Now", &["use Date"]),
    ] {
        let told = said(&session, source).await;
        parts.iter().for_each(|part| assert_has(&told, part));
    }
    let misspelt = try_outcome(&session, "await tools.echo(1); await tools.ecko(2)").await.unwrap();
    assert_eq!(misspelt.usage.tool_calls, 0);
    assert_has(format!("{:?}", misspelt.state), "Did you mean tools.echo?");
    for test in ["tools.ecko", "'ecko' in tools"] {
        let guarded = format!("text(await tools.echo({test} ? await tools.ecko() : 7))");
        assert_eq!(said(&session, &guarded).await, "7");
    }
    let as_data = try_outcome(&session, "await tools.echo('ecko'); await tools.ecko(2)").await.unwrap();
    assert_eq!(as_data.usage.tool_calls, 0);
}

#[tokio::test]
async fn a_failed_tool_rejects_with_all_that_is_known() {
    let server = Server::start(&[]).await;
    let failure =
        "{ isError: true, content: [{ type: 'text', text: 'no dir' }], structuredContent: { code: 'ENOENT' } }";
    let source = format!(
        "try {{ await tools.mcp({failure}); text('saved') }} catch (e) {{ text([e.message, e.tool, e.code, e.result.isError]) }}"
    );
    assert_eq!(said(&open(&server).await, &source).await, r#"["no dir","mcp","ENOENT",true]"#);
    assert_eq!(said(&open(&server).await, "await tools.fail().catch(e => text(e.retryAfter))").await, "30");
}

#[tokio::test]
async fn the_function_that_is_missing_is_the_one_named() {
    let server = Server::start(&[]).await;
    for session in [open(&server).await, builder(&server).await.edition(1).open().await.unwrap()] {
        for (source, callee) in [
            ("const xs = []; xs.foo('a'.trim())", "xs.foo"),
            ("const o = { f: () => ({}) };\no.f(1).g(o.f(\n2))", "o.f(...).g"),
            ("const o = {}; o.spread(...[1].map(String))", "o.spread"),
            ("const o = {};\n  o.none()", "o.none"),
        ] {
            assert_has(said(&session, source).await, &format!("TypeError: {callee} is not a function"));
        }
    }
}

#[tokio::test]
async fn calls_wait_their_turn_and_are_capped_and_can_be_aborted() {
    let (server, running, most) =
        (Server::start(&[]).await, Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let peak = most.clone();
    let counted = Tool::new("counted", move |_| {
        let running = running.clone();
        peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        async move { Ok(json!(running.fetch_sub(1, SeqCst))) }
    });
    let limits = Limits::default().concurrent_calls(5).tool_calls(1500);
    let session = builder(&server).await.tool(counted).limits(limits).open().await.unwrap();
    let flood = "const all = await Promise.allSettled(Array.from({ length: 1502 }, () => tools.counted()));
        text(all.filter(result => result.status === 'fulfilled').length)";
    let told = said(&session, flood).await;
    assert!(told.starts_with("1500\n[Note: 2 calls were not made") && most.load(SeqCst) <= 5, "{told}");

    let aborted = "await tools.hang(1, { signal: AbortSignal.timeout(1) }).catch(e => e.name)";
    assert_eq!(said(&session, aborted).await, "TimeoutError");
}

#[tokio::test]
async fn cut_text_can_be_loaded_and_media_count() {
    let server = Server::start(&[]).await;
    let session = open(&server).await;
    let small = async |source: &str| {
        let execute = Execute::new(source).observation(Observation::default().max_output_tokens(1000));
        soon(session.execute(execute).await.unwrap().finish()).await.unwrap()
    };
    let cut = small("text('start'); text('x'.repeat(9000)); text('end')").await.text();
    assert!(cut.len() <= 4000 && cut.starts_with("start") && cut.ends_with("end"));
    let load = &cut[cut.find("load(").unwrap()..cut.find(" returns").unwrap()];
    assert_eq!(said(&session, &format!("{load}.length")).await, "9010");
    assert!(session.export_store().await.unwrap().is_empty());

    let images = small("for (let n = 0; n < 70; n++) image('data:image/png;base64,AAAA')").await;
    assert_eq!(images.content.iter().filter(|item| matches!(item, Content::Image { .. })).count(), 2);
    assert_has(images.text(), "68 images");
    let printed = said(&session, "await tools.mcp({ content: [{ type: 'image', data: 'A'.repeat(5000) }] })").await;
    assert_has(printed, "5000 characters of base64");
}

#[tokio::test]
async fn a_run_keeps_its_budget_and_its_timers() {
    for flags in [&[][..], &KEEP_NONE] {
        let server = Server::start(flags).await;
        let client = server.client().await;
        let source = "for (let n = 0; n < 50; n++) { text('x'.repeat(4000)); await tools.t() } text('the end')";
        let mut progress = client.run(run_of(source).max_output_tokens(1000)).await.unwrap();
        let mut shown = progress.outcome.text();
        while let [call] = calls(&progress) {
            progress = client.resume(resume(&progress).output(&call.invocation_id, &json!(0))).await.unwrap();
            shown += &progress.outcome.text();
        }
        assert!(shown.len() <= 4000 && shown.ends_with("the end"), "{}", shown.len());

        let source = "await Promise.race([tools.t(), new Promise(resolve => setTimeout(resolve, 20, 'timeout'))])";
        let paused = client.run(run_of(source)).await.unwrap();
        // The time that the host names is the subject of this test.
        tokio::time::sleep(paused.outcome.next_timer.unwrap()).await;
        let ended = client.resume(resume(&paused)).await.unwrap().outcome;
        assert!(ended.state == State::Completed && ended.text().starts_with("timeout"), "{ended:?}");
    }
}

#[tokio::test]
async fn hmac_and_intl_give_the_standard_results() {
    let server = Server::start(&[]).await;
    let session = open(&server).await;
    // Test case 2 of RFC 4231.
    let hmac = "const bytes = value => new TextEncoder().encode(value), data = bytes('what do ya want for nothing?');
        const key = await crypto.subtle.importKey('raw', bytes('Jefe'), { name: 'HMAC', hash: 'SHA-256' }, false, ['sign', 'verify']);
        const mac = await crypto.subtle.sign('HMAC', key, data);
        text(Buffer.from(mac).toString('hex').slice(0, 16), await crypto.subtle.verify('HMAC', key, mac, data))";
    assert_eq!(said(&session, hmac).await, "5bdcc146bf60754e true");
    let intl = "[new Intl.RelativeTimeFormat('en', { numeric: 'auto' }).format(-0, 'day'),
        new Intl.Locale('de-DE').weekInfo.firstDay, new Intl.Collator().constructor === Intl.Collator]";
    assert_eq!(said(&session, intl).await, r#"["today",1,true]"#);
}

#[tokio::test]
async fn cellhosts_own_rules_are_the_default_and_each_set_is_described_truly() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let described = async |edition| client.describe_tools(Describe::default().edition(edition)).await;
    assert_has(described(1).await.unwrap().description, "check `isError`");
    assert_has(described(0).await.unwrap().description, "the last expression's value is shown");
    assert_refused(described(3).await.unwrap_err(), Code::INVALID_ARGUMENT);
    assert_refused(client.session().edition(3).open().await.unwrap_err(), Code::INVALID_ARGUMENT);
    for (flags, printed) in [(&["--edition=2"][..], "42\n"), (&[], "42\n"), (&["--edition=1"], "")] {
        assert_eq!(finish(cellhost().args(["run", "-"]).args(flags), "6 * 7").await.1, printed);
    }
}

#[tokio::test]
async fn a_default_export_runs_though_its_name_is_read() {
    let source = "async function job() { text(await tools.echo(7)) } export default job; text(job.name)";
    assert_eq!(said(&open(&Server::start(&[]).await).await, source).await, "job\n7");
}

#[tokio::test]
async fn codexs_wire_notes_what_it_drops_and_edition_1_is_the_same() {
    let server = Server::start(&[]).await;
    let mut lease = Lease::open(&server, Default::default()).await;
    let hang = |name| Tool::new(name, |_| std::future::pending());
    let session = server.client().await.session().edition(1).tool(hang("a")).tool(hang("b")).open().await.unwrap();
    for (source, expected) in [
        ("async function main() { await tools.a(); await tools.b() } main()", "may not have taken effect: tools.a (1)"),
        ("async function main() { await tools.a() }", "[Note: The script printed nothing and called no tool"),
        ("async function main() { await tools.a() } text('on')", "on\n[Note: The function main was never called"),
        ("export default async () => tools.a(); text('on')", "the default export was never called"),
        ("setTimeout(() => text('never'), 1e6); text('on')", "[Note: The script ended before a timer fired"),
        ("Promise.reject(new Error('lost')); text('on')", "The first rejection: Error: lost]"),
        ("text(12345678901234567891)", "12345678901234567891 has too many digits"),
        ("text(Number('9007199254740993'))", "9007199254740993 has too many digits"),
        ("try { notify('') } catch (e) { text([typeof e, typeof searchTools], 2) }", r#"["string","undefined"]"#),
    ] {
        let outcome = try_outcome(&session, source).await.unwrap();
        assert_has(outcome.text(), expected);
        assert_eq!(lease.run(source).await, format!("completed {}", outcome.text().replace('\n', " ")));
    }
    for deep in ["(".repeat(4000) + "1" + &")".repeat(4000), "1".to_owned() + &"+1".repeat(200_000)] {
        let ending = lease.run(&format!("function main() {{}} text(1); {deep}")).await;
        assert!(ending.starts_with("completed 1") || ending.contains("RangeError"), "{ending}");
    }
    let sound = "text(await Promise.race([1, new Promise(r => setTimeout(r, 1e6))]) + 9007199254740991)";
    assert_eq!(lease.run(sound).await, "completed 9007199254740992");
}

#[tokio::test]
async fn no_budget_cuts_a_note() {
    let server = Server::start(&[]).await;
    let source = "text('x'.repeat(9000)); setTimeout(() => text('never'), 1e6); exit()";
    let outcome = server.client().await.run(run_of(source).max_output_tokens(100)).await.unwrap().outcome;
    let [note] = &outcome.notes[..] else { panic!("{outcome:?}") };
    assert!(note.starts_with("[Note: The script ended before a timer") && outcome.text().ends_with(note));
}
