//! What a model is told of its tools, and what a cell can find out.

use cellhost::client::{Code, Describe, Execute, State, Tool};
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command};

use crate::support::{Files, Server, assert_has, assert_refused, finish, said};

fn echo(name: &str, schema: &Value) -> Tool {
    Tool::new(name, |call| async { Ok(call.input.unwrap_or_default()) }).input_schema(schema)
}

fn order_schema() -> Value {
    let line = json!({ "properties": { "sku": { "type": "string" }, "parts": { "items": { "$ref": "#/$defs/line" } } }, "required": ["sku"] });
    json!({
        "type": "object",
        "properties": {
            "lines": { "type": "array", "items": { "$ref": "#/$defs/line" }, "description": "What */ to ship\n@ts-expect-error" },
            "ship-by": { "enum": ["air", "sea"] },
        },
        "required": ["lines"],
        "additionalProperties": false,
        "$defs": { "line": line },
    })
}

fn many() -> impl Iterator<Item = Tool> {
    let filler = (0..2499).map(|n| {
        echo(&format!("get_record_{n}"), &order_schema())
            .namespace(format!("service{}", n % 400))
            .description("Returns a record.")
    });
    filler.chain([echo("refundPayment", &order_schema())
        .namespace("billing")
        .description("Gives money back. Needs a record.")])
}

#[tokio::test]
async fn a_description_shrinks_to_its_budget() {
    let client = Server::start(&[]).await;
    let describe = async |count, tokens: Option<u64>| {
        let request = tokens.into_iter().fold(Describe::default(), Describe::max_tokens);
        client.client().await.describe_tools(many().take(count).fold(request, Describe::tool)).await
    };
    let full = describe(20, None).await.unwrap();
    assert_has(&full.description, &full.declarations);
    assert_has(&full.declarations, "service7__get_record_7(input: { /** What *\\/ to ship");
    assert_eq!(full.input_schema["required"], json!(["source"]));

    let brief = describe(20, Some(full.tokens - 1)).await.unwrap();
    assert!(brief.declares_tools && brief.tokens < full.tokens && !brief.declarations.contains("to ship"));
    assert_has(describe(20, Some(700)).await.unwrap().description, "Their names: service0__get_record_0, ");
    for (budget, most) in [(None, 1499), (Some(600), 600)] {
        let index = describe(2500, budget).await.unwrap();
        assert!(!index.declares_tools && index.description.len() as u64 <= 4 * most, "{}", index.tokens);
        assert_has(index.description, "There are 2500 tools");
    }
    assert_refused(describe(1, Some(599)).await.unwrap_err(), Code::INVALID_ARGUMENT);
}

#[tokio::test]
async fn the_start_of_a_description_stands_alone_and_types_are_declared_once() {
    let server = Server::start(&[]).await;
    let described =
        server.client().await.describe_tools(many().take(40).fold(Describe::default(), Describe::tool)).await;
    let description = described.unwrap().description;
    let start = &description[..description.floor_char_boundary(2048)];
    ["store()", "searchTools(", "service39"].into_iter().for_each(|part| assert_has(start, part));
    assert_eq!(description.matches("type T_line").count(), 1);

    let schema = json!({ "properties": {
        "n": { "anyOf": [{ "not": {} }, { "type": "number" }] },
        "id": { "type": "string", "format": "uuid", "pattern": "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12})$" },
    } });
    let tools = Describe::default().tool(echo("get", &schema).read_only()).tool(echo("wipe", &json!({})).destructive());
    let declarations = server.client().await.describe_tools(tools).await.unwrap().declarations;
    ["n?: number", "read-only", "destructive"]
        .into_iter()
        .for_each(|part| assert_has(declarations.to_lowercase(), part));
    assert!(!declarations.contains("0-9a-f"));
}

#[tokio::test]
async fn a_cell_finds_one_tool_among_thousands() {
    let server = Server::start(&[]).await;
    let session =
        many().fold(server.client().await.session(), |session, tool| session.tool(tool)).open().await.unwrap();
    let source =
        "const [best, ...rest] = searchTools('refunding payments by record', 3); text(best); text(rest.length);
        text(describeTool(best.name)); describeTool('refundPayment')";
    let outcome = session.execute(Execute::new(source)).await.unwrap().finish().await.unwrap();
    assert_has(outcome.text(), "{\"name\":\"billing__refundPayment\",\"description\":\"Gives money back.\"}\n2\n");
    assert_has(outcome.text(), "parts?: T_line[] };\ndeclare const tools");
    let State::Failed(error) = outcome.state else { panic!() };
    assert_has(error, "Did you mean tools.billing__refundPayment?");
}

#[tokio::test]
async fn input_that_breaks_its_schema_is_never_sent() {
    let (server, trap) = (Server::start(&[]).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let remote = format!("http://{}/schema#/a", trap.local_addr().unwrap());
    let tools = [
        echo("order", &order_schema()),
        echo(
            "remote",
            &json!({ "$schema": remote, "properties": { "far": { "$ref": remote }, "near": { "type": "null" } } }),
        ),
        echo("optional", &json!({ "type": "object" })),
        echo("broken", &json!({ "type": 7 })),
        echo("circular", &json!({ "$ref": "#" })),
        echo("patch", &json!({ "type": "object" })).freeform(),
    ];
    let source = "for (const [name, input] of [['order', { lines: [{ sku: 'a', parts: [{ sku: 1 }, {}] }], 'ship-by': 'mule' }], ['order'],
        ['remote', { far: 1, near: 2 }], ['remote', { far: 1 }], ['optional'], ['broken', 1], ['circular', 1], ['patch', 'text']])
        text(await tools[name](input).then(() => 'sent', error => error.message))";
    let run = async |session: cellhost::client::SessionBuilder| {
        let execute = Execute::new(source).tools(tools.clone());
        session.open().await.unwrap().execute(execute).await.unwrap().finish().await.unwrap()
    };

    let checked = run(server.client().await.session()).await;
    for part in [
        "input.lines[0].parts[0].sku: 1 is not of type \"string\"",
        "input.lines[0].parts[1].sku is required",
        "input[\"ship-by\"]: \"mule\" is not one of",
        "tools.order was not called: input.lines is required.",
        "tools.remote was not called: input.near: ",
    ] {
        assert_has(checked.text(), part);
    }
    assert_eq!((checked.usage.tool_calls, checked.text().matches("sent").count()), (5, 5));
    assert_eq!(run(server.client().await.session().skip_input_validation()).await.usage.tool_calls, 8);
    assert!(trap.into_std().unwrap().accept().is_err(), "a remote schema was fetched");
}

#[tokio::test]
async fn schemas_from_generators_are_checked_as_they_are_meant() {
    let variant = |kind: &str| json!({ "type": "object", "properties": { "kind": { "const": kind }, "size": { "type": "integer" } } });
    let schema = json!({ "required": ["id"], "properties": {
        "note": { "type": "string", "nullable": true },
        "pet": { "anyOf": [{ "oneOf": [variant("cat"), variant("dog")] }, { "type": "null" }] },
        "raw": { "const": { "$ref": "x" } },
        "either": { "oneOf": [{ "$ref": "https://example.com/far" }, { "type": "string" }] },
        "anchored": { "$ref": "#whole" },
        "count": { "$anchor": "whole", "type": "integer" },
        "quirks": { "pattern": "(?P<", "items": [{}], "exclusiveMinimum": true, "$ref": "#/components/absent" },
    } });
    let server = Server::start(&[]).await;
    let session = server.client().await.session().tool(echo("t", &schema)).open().await.unwrap();
    for (input, expected) in [
        ("{ id: 1, note: null, raw: { $ref: 'x' }, quirks: 'a' }", r#"{"id":1,"#),
        ("{ id: 1, either: 'a' }", r#"{"id":1,"#),
        ("{ id: 1, anchored: 'a' }", r#"called: input.anchored: "a" is not of type "integer""#),
        ("{}", "called: input.id is required."),
        ("{ id: 1, note: 2 }", r#"called: input.note: 2 is not of type "string", or"#),
        ("{ id: 1, pet: { kind: 'dog', size: 'big' } }", r#"called: input.pet.size: "big" is not of type "integer"."#),
    ] {
        assert_has(said(&session, &format!("text(await tools.t({input}))")).await, expected);
    }
}

#[tokio::test]
#[ignore = "needs tsc"]
async fn tsc_accepts_the_declarations_and_checks_scripts_by_them() {
    let cycle = json!({ "$ref": "#/d/a", "d": { "a": { "anyOf": [{ "$ref": "#/d/b" }, { "items": { "$ref": "#/d/a" } }] }, "b": { "allOf": [{ "$ref": "#/d/a" }] } } });
    let mixed = json!({ "properties": { "a": { "type": "string" }, "": { "const": { "x": [-1, 1e99] } } }, "additionalProperties": { "type": "number" } });
    let tuple = json!({ "type": "array", "items": [{ "type": ["string", "null"] }, { "$ref": "#" }], "minItems": 1 });
    let tools = [
        echo("order", &order_schema())
            .description("@ts-expect-error */ declare const boom: ;")
            .output_schema(&order_schema()),
        echo("new", &cycle).output_schema(&mixed).mcp_results(),
        echo("delete", &tuple).output_schema(&json!(false)),
        echo("2 patch", &json!({})).freeform(),
    ];
    let (server, files) = (Server::start(&[]).await, Files::new());
    let described =
        server.client().await.describe_tools(tools.into_iter().fold(Describe::default(), Describe::tool)).await;
    let declarations = files.write("tools.d.ts", described.unwrap().declarations);
    let script = "export {};
        text((await tools.order({ lines: [{ sku: 'a', parts: [{ sku: 'b' }] }] })).lines[0].sku.length);
        text((await tools.new([])).structuredContent?.a?.length);
        // @ts-expect-error
        await tools.order({ lines: [], 'ship-by': 'mule' });";
    let mut tsc = Command::new("tsc");
    tsc.args([
        "--noEmit",
        "--strict",
        "--target",
        "esnext",
        "--module",
        "esnext",
        &declarations,
        &files.write("cell.ts", script),
    ]);
    let (status, output, _) = finish(tsc.current_dir(files.path("")), "").await;
    assert_eq!(status, 0, "{output}");
}
