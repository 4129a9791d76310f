//! APIs as tools, and the credentials that requests bring for them.

use axum::response::Response;
use cellhost::client::{Resume, Run, Session};
use serde_json::{Value, json};

use crate::{
    mcp::listing,
    runs::calls,
    support::{
        Files, Server, assert_has, cellhost, finish, said,
        web::{FakeWeb, Seen, json_response},
    },
};

pub const PETS: &str = "
openapi: 3.1.0
servers: [{ url: 'ORIGIN/{version}', variables: { version: { default: v1 } } }]
paths:
  /pets/{id}:
    parameters: [{ name: id, in: path, schema: { type: string } }]
    get:
      operationId: pets/get
      parameters:
        - { name: id, in: query, schema: { type: array } }
        - { name: X-Note, in: header, schema: { anyOf: [{ type: string }, { type: 'null' }] } }
        - { name: filter, in: query, schema: { type: object, properties: { on: {} } } }
      responses:
        200: { content: { application/json: { schema: { $ref: '#/components/schemas/Pet' } } } }
    delete:
      requestBody: { content: { application/json: { schema: { $ref: '#/components/schemas/Pet' } } } }
    put: { parameters: [{ $ref: 'other.yaml#/p' }] }
  /form:
    post:
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: { oneOf: [{ properties: { to: { type: [string, 'null'] }, 'ids[]': {} } }] }
    put: { requestBody: { content: { multipart/form-data: { schema: { properties: { photo: { format: binary } } } } } } }
  /far:
    servers: [{ url: FAR }]
    get: {}
components:
  schemas:
    Pet: { type: object, properties: { age: { type: integer }, mother: { $ref: '#/components/schemas/Pet' } } }
";

pub fn pet_shop(seen: &Seen) -> Response {
    let reply = |status, header: (&str, &str), body: &'static [u8]| {
        Response::builder().status(status).header(header.0, header.1).body(body.into()).unwrap()
    };
    match seen.line.rsplit('/').next().unwrap() {
        "empty" => reply(204, ("x", ""), b""),
        "text" => reply(200, ("content-type", "text/csv"), b"a,b"),
        "photo" => reply(200, ("content-type", "image/png"), b"\x89P"),
        "busy" => reply(429, ("retry-after", "0"), b""),
        "away" => reply(302, ("location", seen.header("x-note")), b""),
        "astray" => reply(302, ("x", ""), b""),
        "gone" => json_response(404, json!({ "why": seen.header("authorization") })),
        _ => json_response(200, json!({ "age": "no number", "as": seen.header("authorization") })),
    }
}

async fn shop(flags: &[&str]) -> (Server, FakeWeb, FakeWeb, Files) {
    let (api, far, files) = (FakeWeb::start(pet_shop).await, FakeWeb::start(pet_shop).await, Files::new());
    files.write(
        "pets.yaml",
        format!("\u{FEFF}{}", PETS.replace("ORIGIN", &api.origin).replace("FAR", &far.origin).replace('\n', "\r\n")),
    );
    let entry =
        json!({ "shop": { "openapi": "pets.yaml", "headers": { "Authorization": "Bearer ${credential:shop}" } } });
    let (server, mut log) = Server::start_logged(&[&["--mcp-config", &listing(&files, &entry)], flags].concat()).await;
    log.find("leaving out put").await;
    (server, api, far, files)
}

async fn session_of(server: &Server, credential: &str) -> Session {
    server
        .client()
        .await
        .session()
        .mcp_server("shop")
        .credential("shop", credential)
        .skip_input_validation()
        .open()
        .await
        .unwrap()
}

#[tokio::test]
async fn operations_become_requests_and_answers_become_values() {
    let (server, api, far, _files) = shop(&[]).await;
    let session = session_of(&server, "ann-secret").await;
    for (call, line, body, result) in [
        (
            "pets_get({ id: 'a/../b?c#', query_id: [1, '&x'], filter: { on: true } })",
            "GET /v1/pets/a%2F..%2Fb%3Fc%23?id=1&id=%26x&on=true",
            "",
            "no number",
        ),
        ("delete_pets_id({ id: 'empty', body: { age: 1 } })", "DELETE /v1/pets/empty", r#"{"age":1}"#, "null"),
        (
            "post_form({ body: { a: { b: [{ c: ' ' }] }, d: [1, 2] } })",
            "POST /v1/form",
            "a%5Bb%5D%5B0%5D%5Bc%5D=%20&d=1&d=2",
            "age",
        ),
        (
            "put_form({ body: { photo: { data: 'aGk=', name: 'a.png' } } })",
            "PUT /v1/form",
            "name=\"photo\"; filename=\"a.png\"",
            "age",
        ),
        ("post_form({ body: { 'ids[]': [1] } })", "POST /v1/form", "ids%5B%5D=1", "age"),
        (
            "delete_pets_id({ id: 2n ** 70n, body: { age: -(2n ** 70n), n: [9007199254740993] } })",
            "DELETE /v1/pets/1180591620717411303424",
            r#"{"age":-1180591620717411303424,"n":[9007199254740993]}"#,
            "age",
        ),
        ("pets_get({ id: 'text' })", "GET /v1/pets/text", "", "a,b"),
        ("pets_get({ id: 'photo' })", "GET /v1/pets/photo", "", r#"{"mimeType":"image/png","data":"iVA="}"#),
        (
            "pets_get({ id: 'gone' }).catch(e => [e.status, e.body])",
            "GET /v1/pets/gone",
            "",
            r#"[404,{"why":"Bearer [redacted]"}]"#,
        ),
    ] {
        assert_has(said(&session, &format!("text(await tools.shop__{call})")).await, result);
        assert_eq!((&*api.last().line, api.last().header("authorization")), (line, "Bearer ann-secret"));
        assert_has(api.last().body, body);
    }
    said(&session, "await Promise.allSettled([tools.shop__pets_get({ id: 'busy' }), tools.shop__delete_pets_id({ id: 'busy' }), tools.shop__get_far()])").await;
    assert_eq!(
        (api.count("GET /v1/pets/busy"), api.count("DELETE /v1/pets/busy"), far.last().header("authorization")),
        (6, 1, "")
    );
    assert_has(said(&session, "describeTool('shop__pets_get')").await, "mother?: T_Pet");
}

#[tokio::test]
async fn a_key_that_the_description_lacks_is_sent_with_a_note_unless_it_is_a_near_miss() {
    let (server, api, _far, _files) = shop(&[]).await;
    let session = server.client().await.session().mcp_server("shop").credential("shop", "a-secret");
    let session = session.open().await.unwrap();
    let remove = async |body: &str| {
        said(&session, &format!("await tools.shop__delete_pets_id({{ id: 'p', body: {body} }})")).await
    };
    assert_has(remove("{ Age: 1 }").await, "did you mean age?");
    assert_eq!(api.count("DELETE /v1/pets/p"), 0);
    let told = remove("{ colour: 'red' }").await;
    assert_has(told.split_once("[Note: ").expect(&told).1, "body.colour");
    assert_eq!(api.last().body, r#"{"colour":"red"}"#);
}

#[tokio::test]
async fn no_input_changes_the_host_climbs_the_path_or_adds_a_header_or_a_parameter() {
    let (server, api, far, _files) = shop(&[]).await;
    let session = session_of(&server, "ann-secret").await;
    for input in [
        "{ id: '..' }",
        "{ id: ['.'] }",
        "{ id: '' }",
        "{}",
        "{ id: ['a'] }",
        "{ id: 'a', 'X-Note': ['a'] }",
        "{ id: 'a', admin: 1 }",
        "{ id: 'a', filter: { admin: 1 } }",
        "{ id: 'a', query_id: { admin: 1 } }",
        "{ id: 'a', 'X-Note': 'a\\r\\nAdmin: 1' }",
    ] {
        assert_has(said(&session, &format!("await tools.shop__pets_get({input})")).await, "was not called");
    }
    assert_has(said(&session, "await tools.shop__put_form({ body: { 'a\"\\r\\nb': 1 } })").await, "was not called");
    assert_has(said(&session, "await tools.shop__post_form({ body: { to: ['a'] } })").await, "must not be a list");
    for body in ["{ 'a[b]': 1 }", "{ a: [{ 'b][c': 1 }] }"] {
        assert_has(said(&session, &format!("await tools.shop__post_form({{ body: {body} }})")).await, "no brackets");
    }
    assert_eq!(api.count(""), 0);
    assert_has(
        said(&session, &format!("await tools.shop__pets_get({{ id: 'away', 'X-Note': '{}' }})", far.origin)).await,
        "not followed",
    );
    assert_eq!(said(&session, "await tools.shop__pets_get({ id: 'away', 'X-Note': '/text' })").await, "a,b");
    assert_has(said(&session, "await tools.shop__pets_get({ id: 'astray' })").await, "302");
    assert_eq!(far.count(""), 0);
}

#[tokio::test]
async fn an_entrys_url_moves_every_server_of_that_origin_and_no_redirect_turns_a_write_into_a_read() {
    let api = FakeWeb::start(|seen| match seen.line.split_once("/moved") {
        Some(_) => Response::builder().status(301).header("location", "/new").body("".into()).unwrap(),
        None => json_response(200, "7"),
    });
    let (api, files) = (api.await, Files::new());
    let upload = json!({ "multipart/form-data": { "schema": { "properties": { "file": { "type": "string" } } } } });
    let description = json!({ "openapi": "3.0.0", "servers": [{ "url": "https://api.invalid/v1" }], "paths": {
        "/own": { "servers": [{ "url": "/v1/up" }], "post": {
            "parameters": [{ "name": "tenant", "in": "query", "required": true }], "requestBody": { "content": upload },
        } },
        "/far": { "servers": [{ "url": "https://files.invalid" }], "get": {} },
        "/moved": { "get": {}, "post": {} },
    } });
    let (description, url) = (files.write("api.json", description.to_string()), format!("{}/b?tenant=1", api.origin));
    let servers = listing(&files, &json!({ "shop": { "openapi": description, "url": url } }));
    let (server, mut log) = Server::start_logged(&["--mcp-config", &servers]).await;
    let session = session_of(&server, "").await;
    log.find("https://files.invalid").await;

    assert_eq!(
        said(&session, "await tools.shop__post_own({ body: { file: { data: 'aGk=', name: 'a' } } })").await,
        "7"
    );
    assert_eq!(api.last().line, "POST /b/up/own?tenant=1");
    assert_has(api.last().body, "filename=\"a\"");
    assert_has(said(&session, "await tools.shop__post_own({ tenant: 2 })").await, "was not called");
    assert_eq!(said(&session, "await tools.shop__get_moved()").await, "7");
    assert_has(said(&session, "await tools.shop__post_moved()").await, "not followed");
}

#[tokio::test]
async fn a_credential_is_never_stored_and_each_request_brings_its_own() {
    let stored = Files::new();
    let (server, api, _, _files) = shop(&[
        "--ask=writes",
        "--ledger",
        &stored.path("ledger"),
        "--audit-log",
        &stored.path("audit"),
        "--audit-inputs",
    ])
    .await;
    let client = server.client().await;
    assert_has(
        said(&session_of(&server, "").await, "await tools.shop__get_far()").await,
        "needs the credential \"shop\"",
    );

    let source = "text(await tools.shop__pets_get({ id: 'a' })); await tools.shop__delete_pets_id({ id: 'a' }); text(describeTool('shop__pets_get').includes('mother'))";
    let paused = client
        .run(Run::new(source).mcp_server("shop").credential("shop", "ann-secret\n").can_approve().run_id("r"))
        .await
        .unwrap();
    assert_has(paused.outcome.text(), "Bearer [redacted]");
    assert_has(finish(cellhost().args(["approve", "r", "--server", &server.url]), "").await.2, "now needs credentials");
    assert!(!calls(&client.get_run("r").await.unwrap())[0].needs_approval && api.count("DELETE") == 0);
    let finished = client.resume(Resume::of_run("r").credential("SHOP", "new-secret")).await.unwrap();
    assert!(finished.outcome.text().ends_with("true") && api.last().header("authorization") == "Bearer new-secret");
    for file in std::fs::read_dir(stored.path("")).unwrap() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains("-secret"));
    }
}

#[tokio::test]
async fn swagger_is_read_from_a_url_and_thousands_of_tools_act_like_a_few() {
    let operation = json!({ "post": { "parameters": [
        { "name": "tags", "in": "query", "type": "array", "collectionFormat": "pipes" },
        { "name": "name", "in": "formData", "type": "string", "required": true },
    ] } });
    let paths: serde_json::Map<String, Value> = (0..2000).map(|n| (format!("/p{n}"), operation.clone())).collect();
    let api =
        FakeWeb::start(move |_| json_response(200, json!({ "swagger": "2.0", "basePath": "/base", "paths": paths })))
            .await;
    let server = Server::start(&[
        "--mcp-config",
        &listing(&Files::new(), &json!({ "a": { "openapi": format!("{}/spec", api.origin) } })),
    ])
    .await;
    let source = "const first = tools.a__post_p7; await first({ tags: [1, 2], body: { name: 'x' } });
        text([typeof tools.nothing, 'a__post_p9' in tools, Object.keys(tools).length, first === tools.a__post_p7]); await first({ body: {} })";
    let outcome = server.client().await.run(Run::new(source).mcp_server("a")).await.unwrap().outcome;
    assert_eq!(
        (&*outcome.text(), &*api.last().line, &*api.last().body),
        (r#"["undefined",true,2000,true]"#, "POST /base/p7?tags=1%7C2", "name=x")
    );
    assert_has(format!("{:?}", outcome.state), "input.body.name is required");
}

#[tokio::test]
async fn a_filter_that_would_vanish_is_refused_and_a_moved_api_reaches_no_other_origin() {
    let (api, far, files) = (FakeWeb::start(pet_shop).await, FakeWeb::start(pet_shop).await, Files::new());
    let filters = json!([{ "name": "ids", "in": "query" }]);
    let paths = json!({ "/pets": { "delete": { "parameters": filters } }, "/far": { "servers": [{ "url": far.origin }], "get": {} } });
    files.write(
        "api.json",
        json!({ "openapi": "3.1.0", "servers": [{ "url": "http://127.0.0.1:1" }], "paths": paths }).to_string(),
    );
    let servers = listing(&files, &json!({ "shop": { "openapi": "api.json", "url": api.origin } }));
    let server = Server::start(&["--mcp-config", &servers]).await;
    let session = crate::mcp::open(&server.client().await).await;
    for value in ["[]", "{}", "null"] {
        assert_has(
            said(&session, &format!("await tools.shop__delete_pets({{ ids: {value} }})")).await,
            "cannot be sent",
        );
    }
    let source = "await tools.shop__delete_pets({ ids: [1] }); Object.keys(tools)";
    assert_eq!((&*said(&session, source).await, api.count("DELETE")), (r#"["shop__delete_pets"]"#, 1));
}
