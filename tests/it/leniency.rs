//! What models really write: the web's and Node's globals, fences, TypeScript and a top-level `return`.

use cellhost::client::State;

use crate::{language::check, support::Server};

#[tokio::test]
async fn web_and_node_globals_behave_as_in_node() {
    let outcome = Server::start(&[]).await.run(include_str!("../fixtures/web-globals.js")).await;
    assert_eq!(outcome.state, State::Completed);
    let (text, recorded) = (outcome.text(), include_str!("../fixtures/web-globals.txt"));
    text.lines().zip(recorded.lines()).for_each(|(line, expected)| assert_eq!(line, expected));
    assert_eq!(text.lines().count(), recorded.lines().count() + outcome.notes.len());
}

#[tokio::test]
async fn those_globals_are_the_cells_own() {
    check(&[
        ("const console = 1, URL = 2; globalThis.Buffer = 3; text([console, URL, Buffer])", "[1,2,3]"),
        ("const text = 0; console.count(); console.group()", "default: 1"),
        ("console.count(); text(Buffer.name)", "default: 1\nBuffer"),
        ("text(crypto.randomUUID() === crypto.randomUUID()); text(performance.now() > 0)", "false\ntrue"),
        ("let v = 0; for (let i = 0; i < 1e5; i++) v = [v]; console.log(structuredClone(v))", "[ [ [ [Array] ] ] ]"),
        ("btoa('€')", "FAILED InvalidCharacterError: "),
        ("structuredClone(text)", "FAILED DataCloneError: "),
    ])
    .await;
}

#[tokio::test]
async fn types_and_fences_are_removed() {
    check(&[
        ("\u{FEFF}```ts\r\nconst n: number = 1\r\ntext(n!)\r\n```\r\n", "1"),
        ("enum E { A = 1, B }\nclass C<T> { constructor(private x: T) {} }\ntext([E.B, E[1], new C<string>('s')] satisfies unknown)", r#"[2,"A",{"x":"s"}]"#),
        ("import type { T } from 'types'; namespace N { export const x = <T>1 }; text(N.x)", "1"),
        ("import fs from 'fs'; let unused: string", "FAILED Unsupported import in exec: fs"),
        ("interface I {\n  a: 1\n}\n\nconst é: any = 'é', o: I | null = null; o.a", "FAILED TypeError: Cannot read properties of null (reading 'a')\n    at exec_main.mjs:5:43"),
        ("let a: 1\nawait tools.ehco<string>()", "FAILED TypeError: tools.ehco is not a function. Did you mean tools.echo?"),
    ])
    .await;
}

#[tokio::test]
async fn a_top_level_return_ends_the_cell_and_prints() {
    check(&[
        ("for (const n of [1, 2]) try { return tools.echo({ n }) } finally { text('finally') }", "finally\n{\"n\":1}"),
        (
            "#!/bin/js\nexport const text = 1\nexport default function () {}\nexport { text as t }\nreturn 'r' // end",
            "r",
        ),
        ("const a = 1, b = 2, c = 0; return a < b > (c)", "true"),
        ("const n: number = 0; if (!n) return n; text('no')", "0"),
        ("return; text('no')", ""),
        ("import 'fs'; return 1", "FAILED Unsupported import in exec: fs"),
        ("await import('fs'); return 1", "FAILED Unsupported import in exec: fs"),
    ])
    .await;
}

#[tokio::test]
async fn errors_say_what_to_do_next() {
    let server = Server::start(&[]).await;
    let long = format!("let a = [{}; {}", "1, ".repeat(100), "x".repeat(200));
    let deep = format!("let a: T = {}", "(".repeat(500_000));
    for (source, ending) in [
        ("1\r\n\tlet é漢 = [1, ;\r\n", "at exec_main.mjs:2:18\n\n\tlet é漢 = [1, ;\n\t              ^"),
        ("```js\nif (1) {\n```", "\n\nif (1) {\n        ^"),
        ("let a: number = 1\nlet b = )", "at exec_main.mjs:2:9\n\nlet b = )\n        ^"),
        ("type T = 1\nconst a: T = 1\nreturn /(/", "at exec_main.mjs:3:9\n\nreturn /(/\n        ^"),
        ("class A {\nm() { this.#x } }", "\n\nm() { this.#x } }\n           ^"),
        (&long, &format!("x…\n{}^", " ".repeat(81))),
        (&deep, "the source is nested too deeply"),
        ("\nif (0) return\nthrow new Error('e')", "Error: e\n    at exec_main.mjs:3:11"),
        ("if (0) return\nlet b = [1, ;", "\n\nlet b = [1, ;\n            ^"),
        ("```js\ntext(1)\n```\nThat prints 1.", "no Markdown or prose around it."),
        (
            "await tools['ech-o']({})",
            "Did you mean tools.echo? ALL_TOOLS lists every tool. Nothing was run.\n    at exec_main.mjs:1:7",
        ),
        ("process.env", "use `tools`, which ALL_TOOLS lists.\n    at exec_main.mjs:1:1"),
        ("fetched", "keep JSON with store() and load()."),
    ] {
        let State::Failed(error) = server.run(source).await.state else { panic!("{source}") };
        assert!(error.message.ends_with(ending), "{source:.200}\n{error}");
    }
}
