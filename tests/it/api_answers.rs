//! What a script gets of an API's answer: its headers, its next page and its body.

use std::io::Write;

use axum::response::Response;
use cellhost::client::{Resume, Run};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use crate::{
    mcp::{listing, open},
    runs::calls,
    support::{
        Files, Server, assert_has, said,
        web::{FakeWeb, Seen, api_entry, response},
    },
};

const ALERTS: u32 = 250;
const UNREAD: &str = "has a next page, which the script did not fetch";
pub const ALL_PAGES: &str = "
    const numbers = [];
    for (let input = { owner: 'me', repo: 'shop', state: 'open', per_page: 100 }; input; ) {
        const { body, next } = await tools.gh__alerts(input, { response: true });
        numbers.push(...body.map(alert => alert.number));
        input = next;
    }
    text([numbers.length, new Set(numbers).size])";

/// Pages as GitHub's alerts do: the cursor is only in the link, whose path names the repository by its id.
fn github(seen: &Seen) -> Response {
    let link = |query: &str, relation| format!("<{}/repositories/7/alerts?{query}>; rel=\"{relation}\"", seen.origin());
    let (status, link, body) = match seen.route() {
        "GET /repos/me/shop/alerts" => {
            let size: u32 = seen.field("per_page").parse().unwrap_or(30);
            let from = seen.field("after").trim_matches(['Y', '=', ',']).parse().unwrap_or(0);
            let to = ALERTS.min(from + size);
            let kept = format!("state={}&per_page={size}", seen.field("state"));
            let mut links = vec![link(&format!("{kept}&before=Y{from}"), "prev")];
            links.extend((to < ALERTS).then(|| link(&format!("{kept}&after=Y,{to}%3D"), "next")));
            (200, links.join(", "), (from..to).map(|number| json!({ "number": number })).collect())
        }
        "GET /issues" if seen.field("page") != "3" => {
            let page = seen.field("page").parse().unwrap_or(1) + 1;
            (200, link(&format!("page={page}&labels=a&labels=b&hint=x"), "next last"), json!([]))
        }
        "GET /issues" => (200, String::new(), json!([])),
        "GET /events" => (200, link("per_page=30&secret_cursor=1", "next"), json!([])),
        "POST /issues" => return response(201, &[("location", "/issues/7"), ("set-cookie", "id=1")], ""),
        _ => (404, String::new(), Value::Null),
    };
    let headers = [("link", &*link), ("x-ratelimit-remaining", "9"), ("x-echo", seen.header("authorization"))];
    response(status, &headers, body.to_string())
}

pub async fn github_entry(files: &Files) -> (FakeWeb, Value) {
    let query = |name, kind| json!({ "name": name, "in": "query", "schema": { "type": kind } });
    let cursors =
        [query("state", "string"), query("per_page", "integer"), query("after", "string"), query("before", "string")];
    let paths = json!({
        "/repos/{owner}/{repo}/alerts": { "get": { "operationId": "alerts", "parameters": cursors } },
        "/issues": { "get": { "parameters": [query("page", "integer"), query("labels", "array")] }, "post": {} },
        "/events": { "get": { "parameters": [query("per_page", "integer")] } },
    });
    let api = FakeWeb::start(github).await;
    let mut entry = api_entry(files, &api, json!({ "paths": paths }));
    entry["headers"] = json!({ "Authorization": "Bearer the-hosts-token" });
    (api, entry)
}

#[tokio::test]
async fn a_script_pages_to_the_end_and_is_told_of_a_page_that_it_left() {
    let files = Files::new();
    let (api, entry) = github_entry(&files).await;
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "gh": entry }))]).await;
    let session = open(&server.client().await).await;
    assert_eq!((&*said(&session, ALL_PAGES).await, api.count("")), ("[250,250]", 3));
    for (source, expected) in [
        ("(await tools.gh__get_issues({}, { response: true })).next", r#"{"page":2,"labels":["a","b"]}"#),
        ("(await Promise.all([3, 2, 1].map(page => tools.gh__get_issues({ page })))).length", "3"),
        (
            "const { status, headers, body } = await tools.gh__post_issues({}, { response: true });
             [status, headers.location, headers.get('Location'), 'set-cookie' in headers, body]",
            r#"[201,"/issues/7","/issues/7",false,null]"#,
        ),
        (
            "await tools.gh__alerts({ owner: 'x', repo: 'y' }).catch(({ headers }) => [headers['x-ratelimit-remaining'], headers['x-echo']])",
            r#"["9","Bearer [redacted]"]"#,
        ),
    ] {
        assert_eq!(said(&session, source).await, expected);
    }
    for (source, note) in [
        ("await tools.gh__alerts({ owner: 'me', repo: 'shop' })", UNREAD),
        ("for (const page of [1, 2]) await tools.gh__get_issues({ page })", UNREAD),
        ("await tools.gh__get_events({}, { response: true })", "the operation's parameters cannot ask for it"),
    ] {
        assert_has(said(&session, source).await.split_once("[Note: ").expect(source).1, note);
    }
    let described = server.client().await.describe_tools(cellhost::client::Describe::default().mcp_server("gh")).await;
    assert_has(described.unwrap().description, "{ response: true }");
}

#[tokio::test]
async fn a_response_is_the_same_when_it_is_replayed_or_reused() {
    let files = Files::new();
    let (api, entry) = github_entry(&files).await;
    let flags = ["--mcp-config", &listing(&files, &json!({ "gh": entry })), "--ask=writes"];
    let server = Server::start(&flags).await;
    let first = "const { next } = await tools.gh__get_issues({}, { response: true });";
    let run = Run::new(format!("{first} await tools.gh__post_issues(); next.page")).mcp_server("gh").can_approve();
    let paused = server.client().await.run(run.run_id("r")).await.unwrap();
    server.kill().await;

    let server = Server::start(&flags).await;
    let client = server.client().await;
    let finished = client.resume(Resume::of_run("r").approve(&calls(&paused)[0].invocation_id)).await.unwrap();
    assert_eq!(finished.outcome.text(), "2");
    let session = open(&client).await;
    said(&session, "await tools.gh__get_issues({}); oops()").await;
    assert_has(said(&session, &format!("reuseFinishedCalls(); {first} next.page")).await, "2\n[Note: 1 of 1");
    assert_eq!(api.count("GET"), 2);
}

/// Its rows expire in a hundred years. A run has read a page and has paused, and Ann's script has read one and failed.
#[tokio::test]
async fn the_answers_in_a_stored_ledger_keep_their_heads() {
    let files = Files::new();
    let (api, entry) = github_entry(&files).await;
    let ledger = files.write("ledger", include_bytes!("../fixtures/ledger-v4-answers.sqlite"));
    let servers = listing(&files, &json!({ "gh": entry }));
    let server = Server::start(&["--mcp-config", &servers, "--ask=writes", "--ledger", &ledger]).await;
    let client = server.client().await;
    let paused = client.get_run("r").await.unwrap();
    let finished = client.resume(Resume::of_run("r").approve(&calls(&paused)[0].invocation_id)).await.unwrap();
    assert_eq!(finished.outcome.text(), r#"["9",2]"#);
    let ann = client.session().session_id("ann").mcp_server("gh").open().await.unwrap();
    let source = "reuseFinishedCalls(); (await tools.gh__get_issues({}, { response: true })).next.page";
    assert_has(said(&ann, source).await, "2\n[Note: 1 of 2");
    assert_eq!(api.count("GET"), 0);
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_body_is_read_as_its_media_type_says() {
    let cases: [(&str, &[u8], &str); 11] = [
        ("text/plain; charset=ISO-8859-1; format=flowed", b"caf\xE9", r#""café""#),
        ("Text/Plain ;format=flowed;CHARSET=\"latin1\"", b"caf\xE9", r#""café""#),
        ("application/json; charset=utf-16le", b"[\x001\x00]\x00", "[1]"),
        ("application/problem+json;", b"\xEF\xBB\xBF{\"a\":1}\r\n", r#"{"a":1}"#),
        ("application/pdf; charset=ISO-8859-1", b"\xE9\xFF", r#"{"mimeType":"application/pdf","data":"6f8="}"#),
        ("application/zip;charset=ISO-8859-1", b"\xE9\xFF", r#"{"mimeType":"application/zip","data":"6f8="}"#),
        ("text/plain; name=a.json", b"[1]", r#""[1]""#),
        ("application/x-ndjson", b"{\"a\":1}\n", r#"[{"a":1}]"#),
        ("application/jsonl", b"1\r\n\r\noops\r\n[2]", r#"[1,"oops",[2]]"#),
        ("application/json-seq", b"\x1E1\n\x1E2\n", "[1,2]"),
        ("application/x-ndjson", b"", "[]"),
    ];
    let api = FakeWeb::start(move |seen| {
        let packed = [("content-encoding", "gzip")];
        match seen.field("n").parse::<usize>() {
            _ if !seen.header("accept-encoding").contains("gzip") => response(406, &[], ""),
            Ok(n) if n < cases.len() => response(200, &[("content-type", cases[n].0), packed[0]], gzipped(cases[n].1)),
            Ok(204) => response(204, &packed, ""),
            Ok(300) => response(200, &packed, [gzipped(b"[1,"), gzipped(b""), gzipped(b"2]")].concat()),
            Ok(301) => response(200, &packed, &gzipped(b"[1,2]")[..20]),
            Ok(302) => response(200, &[("content-encoding", "br")], &b"\x0b\x01\x80[1]\x03"[..]),
            _ => response(200, &packed, gzipped(&vec![b' '; 33 << 20])),
        }
    });
    let (api, files) = (api.await, Files::new());
    let paths = json!({ "/": { "get": { "parameters": [{ "name": "n", "in": "query" }] } } });
    let servers = listing(&files, &json!({ "a": api_entry(&files, &api, json!({ "paths": paths })) }));
    let server = Server::start(&["--mcp-config", &servers]).await;
    let session = open(&server.client().await).await;
    for (n, (media_type, _, expected)) in cases.iter().enumerate() {
        let told = said(&session, &format!("JSON.stringify(await tools.a__get({{ n: {n} }}))")).await;
        assert_eq!(told, *expected, "{media_type}");
    }
    assert_eq!(said(&session, "text(await tools.a__get({ n: 204 }))").await, "null");
    assert_eq!(said(&session, "await tools.a__get({ n: 300 })").await, "[1,2]");
    for broken in [301, 302] {
        assert_has(said(&session, &format!("await tools.a__get({{ n: {broken} }})")).await, "cannot be unpacked");
    }
    assert_has(said(&session, "await tools.a__get()").await, "API answer limit of 32 MiB");
}
