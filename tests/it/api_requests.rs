//! What an API's description and entry make of a request.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    mcp::{listing, open},
    support::{
        Files, Server, assert_has, cellhost, run_request, said,
        web::{FakeWeb, api_entry, json_response, response},
    },
};

pub fn behind_proxy<'a>(command: &'a mut Command, proxy: &FakeWeb) -> &'a mut Command {
    for variable in ["no_proxy", "NO_PROXY", "HTTP_PROXY", "all_proxy", "ALL_PROXY"] {
        command.env_remove(variable);
    }
    command.env("http_proxy", &proxy.origin)
}

async fn host_of(description: Value) -> (Server, FakeWeb) {
    let (api, files) = (FakeWeb::start(|_| json_response(200, "7")).await, Files::new());
    let servers = listing(&files, &json!({ "a": api_entry(&files, &api, description) }));
    let (server, mut log) = Server::start_logged(&["--mcp-config", &servers]).await;
    log.find("loaded an API").await;
    (server, api)
}

fn named(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

#[tokio::test]
async fn a_request_needs_only_what_it_can_give() {
    let text = json!({ "type": "string" });
    let pet = |key: &str| json!({ "required": ["kind"], "properties": { "kind": text, key: text } });
    let schemas = json!({
        "Id": { "type": "string", "readOnly": true },
        "Stored": { "properties": { "id": named("Id") } },
        "Plain": { "required": ["id", "name"], "properties": { "id": text, "name": text } },
        "Loop": { "allOf": [named("Loop"), named("Plain"), named("Stored")] },
        "Cat": pet("purr"),
        "Dog": pet("bark"),
    });
    let with_id = |id: Value| json!({ "required": ["id", "name"], "properties": { "id": id, "name": text } });
    let pets = json!([named("Cat"), named("Dog")]);
    let (name, kind) = ("{ name: 'a' }", "{ kind: 'Cat' }");
    let cases = [
        (with_id(named("Id")), name, "7"),
        (with_id(named("Id")), "{}", "body.name is required"),
        (with_id(json!({ "allOf": [named("Id")] })), name, "7"),
        (with_id(json!({ "anyOf": [named("Id"), { "type": "null" }] })), name, "7"),
        (json!({ "allOf": [named("Stored"), { "required": ["id"], "properties": { "name": text } }] }), name, "7"),
        (json!({ "allOf": [named("Stored")], "required": ["id"], "properties": { "name": text } }), name, "7"),
        (json!({ "allOf": [named("Plain"), named("Stored")] }), name, "7"),
        (json!({ "allOf": [named("Plain"), named("Stored")] }), "{}", "body.name is required"),
        (named("Plain"), name, "body.id is required"),
        (json!({ "required": ["ghost"], "properties": { "name": text }, "additionalProperties": false }), name, "7"),
        (json!({ "required": ["extra"], "properties": { "name": text } }), name, "body.extra is required"),
        (json!({ "oneOf": pets, "discriminator": { "propertyName": "kind" } }), kind, "7"),
        (json!({ "oneOf": pets, "discriminator": { "propertyName": "kind" } }), "{}", "was not called"),
    ];
    let operation =
        |schema| json!({ "post": { "requestBody": { "content": { "application/json": { "schema": schema } } } } });
    let mut paths: Value = cases.iter().enumerate().map(|(n, case)| (format!("/p{n}"), operation(&case.0))).collect();
    paths["/loop"] = operation(&named("Loop"));
    let filter = json!({ "allOf": [named("Cat"), { "properties": { "age": { "type": "integer" } } }] });
    paths["/find"] = json!({ "get": { "parameters": [{ "name": "filter", "in": "query", "schema": filter }] } });
    let (server, api) = host_of(json!({ "paths": paths, "components": { "schemas": schemas } })).await;
    let session = open(&server.client().await).await;
    for (n, (schema, body, expected)) in cases.iter().enumerate() {
        let told = said(&session, &format!("await tools.a__post_p{n}({{ body: {body} }})")).await;
        assert!(told == *expected || (*expected != "7" && told.contains(expected)), "{schema}: {told}");
    }
    assert_eq!(said(&session, "await tools.a__get_find({ filter: { kind: 'Cat', age: 2 } })").await, "7");
    assert_eq!(api.last().line, "GET /find?kind=Cat&age=2");
}

#[tokio::test]
async fn each_part_and_each_body_gets_the_type_that_is_described() {
    let (text, file) = (json!({ "type": "string" }), json!({ "type": "string", "format": "binary" }));
    let fields = json!({
        "photo": file, "meta": { "type": "object" }, "sheet": { "type": "string", "contentMediaType": "text/csv" },
        "page": { "type": "string", "contentMediaType": "text/html" },
        "scan": { "contentMediaType": "application/pdf" }, "maybe": { "anyOf": [file, { "type": "null" }] },
        "either": { "anyOf": [file, text] }, "many": { "anyOf": [{ "type": "array", "items": file }, { "type": "null" }] },
    });
    let encoding =
        json!({ "photo": { "contentType": "image/*, image/png" }, "meta": { "contentType": "application/ld+json" } });
    let body = |content| json!({ "post": { "requestBody": { "content": content } } });
    let paths = json!({
        "/parts": body(json!({ "multipart/form-data": { "schema": { "properties": fields }, "encoding": encoding } })),
        "/json": body(json!({ "application/json-patch+json": {}, "text/json": {}, "application/json; v=2": {} })),
        "/lines": body(json!({ "application/x-ndjson": {} })),
    });
    let (server, api) = host_of(json!({ "paths": paths })).await;
    let session = open(&server.client().await).await;
    let sent = async |call: &str| {
        assert_eq!(said(&session, &format!("await tools.a__post_{call}")).await, "7");
        api.last()
    };
    for (field, expected) in [
        ("photo: 'hi'", "filename=\"photo\"\r\ncontent-type: image/png\r\n\r\nhi\r"),
        ("photo: { data: 'aGk=', mimeType: 'image/gif' }", "content-type: image/gif\r\n\r\nhi\r"),
        ("meta: { a: 1 }", "name=\"meta\"\r\ncontent-type: application/ld+json\r\n\r\n{\"a\":1}\r"),
        ("sheet: { data: 'aGk=', name: 'a.csv' }", "filename=\"a.csv\"\r\ncontent-type: text/csv\r\n\r\nhi\r"),
        ("page: 'hi'", "name=\"page\"\r\ncontent-type: text/html\r\n\r\nhi\r"),
        ("sheet: 'hi'", "filename=\"sheet\"\r\ncontent-type: text/csv\r\n\r\nhi\r"),
        ("photo: { text: 'test', name: 'a.txt' }", "filename=\"a.txt\"\r\ncontent-type: image/png\r\n\r\ntest\r"),
        ("scan: { data: 'aGk=' }", "filename=\"scan\"\r\ncontent-type: application/pdf\r\n\r\nhi\r"),
        ("maybe: 'hi'", "filename=\"maybe\""),
        ("either: { data: 'aGk=' }", "filename=\"either\""),
        ("either: 'hi'", "name=\"either\"\r\n\r\nhi\r"),
        ("many: ['a', { data: 'aGk=', name: 'b' }]", "filename=\"b\""),
    ] {
        assert_has(sent(&format!("parts({{ body: {{ {field} }} }})")).await.body, expected);
    }
    assert_eq!(sent("json({ body: {} })").await.header("content-type"), "application/json; v=2");
    assert_eq!(sent("lines({ body: [{ a: 1 }, 2] })").await.body, "{\"a\":1}\n2\n");
}

#[tokio::test]
async fn a_call_carries_its_trace_and_its_id() {
    let key = json!([{ "name": "Idempotency-Key", "in": "header", "required": true }]);
    let (server, api) = host_of(json!({ "paths": { "/pay": { "post": { "parameters": key }, "put": {} } } })).await;
    let source =
        "await tools.a__post_pay(); await tools.a__post_pay({ 'Idempotency-Key': 'own' }); await tools.a__put_pay()";
    let mut request = tonic::Request::new(run_request(source));
    request.get_mut().mcp_servers = vec!["a".into()];
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    request.metadata_mut().insert("traceparent", trace.parse().unwrap());
    let calls = server.service().await.run(request).await.unwrap().into_inner().mcp_calls;
    let seen = api.seen.lock().clone();
    let keys: Vec<_> = seen.iter().map(|seen| seen.header("idempotency-key")).collect();
    assert_eq!(keys, [&calls[0].invocation_id, "own", ""]);
    assert!(seen.iter().all(|seen| seen.header("traceparent") == trace));
}

#[tokio::test]
async fn a_key_in_the_query_is_a_credential_and_no_proxy_gets_a_call_to_loopback() {
    let api = FakeWeb::start(|seen| match seen.route() {
        "GET /old" => response(301, &[("location", "/new?key=stale")], ""),
        _ => response(200, &[("x-self", &seen.line)], format!("{} {}", seen.line, seen.field("key"))),
    });
    let (api, proxy, files) = (api.await, FakeWeb::start(|_| json_response(502, "{}")).await, Files::new());
    let paths = json!({ "/old": { "get": { "parameters": [{ "name": "key", "in": "query", "required": true }] } } });
    let mut entry = api_entry(&files, &api, json!({ "paths": paths }));
    entry["url"] = format!("{}?key=${{credential:shop}}&v=1", api.origin).into();
    let flags = ["--mcp-config", &listing(&files, &json!({ "a": entry }))];
    let (server, _log) = Server::spawn_logged(behind_proxy(&mut cellhost(), &proxy), &flags).await;
    let session =
        server.client().await.session().mcp_server("a").credential("shop", "top&se*cret").open().await.unwrap();
    let source =
        "const { headers, body } = await tools.a__get_old({}, { response: true }); headers['x-self'] + ', ' + body";
    assert_eq!(said(&session, source).await, "GET /new?v=1&key=[redacted], GET /new?v=1&key=[redacted] [redacted]");
    assert_eq!(api.seen.lock()[0].line, "GET /old?v=1&key=top%26se*cret");
    assert_has(said(&open(&server.client().await).await, "await tools.a__get_old()").await, "needs the credential");
    assert_eq!(proxy.count(""), 0);
}
