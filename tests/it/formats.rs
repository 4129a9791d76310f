//! `CSV`, `YAML`, `DOMParser` and `node:zlib`.

use cellhost::client::Limits;

use crate::{
    slips::open,
    support::{Server, assert_has, said},
};

#[tokio::test]
async fn csv_reads_as_spreadsheets_save_it_or_names_what_is_wrong() {
    let (_server, shop, session) = open().await;
    for text in [
        r#"name,note\n"Lee, A","say ""hi"""\nBo,"#,
        r#"\uFEFFname, note\r\n\r\n"Lee, A","say ""hi"""\r\nBo,\r\n,\r\n  \r\n"#,
        r#"name;note;\r"Lee, A";"say ""hi""";\rBo;;\r"#,
        r#"sep=|\nname|note\nLee, A|"say ""hi"""\nBo|""\n"#,
        r#"name\tnote\nLee, A\t"say ""hi"""\nBo\t"#,
    ] {
        let expected = r#"[{"name":"Lee, A","note":"say \"hi\""},{"name":"Bo","note":""}]"#;
        shop.expect_exactly(&session, &[(&format!("CSV.parse(`{text}`)"), expected)]).await;
    }
    let sound = [
        ("[CSV.parse(''), CSV.parse('a;b\\n1', {header: false, delimiter: ','})]", r#"[[],[["a;b"],["1"]]]"#),
        ("Object.keys(CSV.parse('__proto__\\n1')[0])", r#"["__proto__"]"#),
        (
            "CSV.stringify([{a: 'x,\"', b: null}, {c: 9007199254740993, a: '1\\n2'}])",
            "a,b,c\n\"x,\"\"\",,\n\"1\n2\",,9007199254740993\n",
        ),
        (
            "CSV.parse(CSV.stringify(Array.from({length: 5e4}, (_, n) => ({n, é: `\\n${n}`})))).at(-1)",
            r#"{"n":"49999","é":"\n49999"}"#,
        ),
    ];
    shop.expect_exactly(&session, &sound).await;
    let caught = [
        ("CSV.parse('a,b\\r\\n1,2\\r\\n\\r\\n3')", "the row at line 4 has 1 fields, but the header has 2"),
        ("CSV.parse('a,b\\n1,\"2\\n3,4')", "a quote in the row at line 2 is never closed"),
        ("CSV.parse('a,a\\n1,2')", "two columns are named \"a\""),
        ("CSV.parse('a\\n1', {dynamicTyping: true})", "Every field is a string"),
        ("CSV.parse('1|2', {separator: '|'})", "has no option separator"),
        ("CSV.parse('1,2', {columns: ['a', 'b']})", "takes no names for columns"),
        ("CSV.parse({text: 'a'})", "expects a string, and got object"),
    ];
    shop.expect_caught(&session, &caught).await;
}

#[tokio::test]
async fn yaml_has_anchors_and_merge_keys() {
    let (_server, shop, session) = open().await;
    let sound = [
        (
            r"YAML.parse('\uFEFFa: &a {x: 1, y: no}\r\nb:\r\n  <<: *a\r\n  x: 007\r\n3: [~, 1.5, true]')",
            r#"{"3":[null,1.5,true],"a":{"x":1,"y":"no"},"b":{"x":"007","y":"no"}}"#,
        ),
        (
            "const value = {a: ['no', '1', '', 'x: y\\nz', null, 0.5], b: {}}; YAML.parse(YAML.stringify(value))",
            r#"{"a":["no","1","","x: y\nz",null,0.5],"b":{}}"#,
        ),
        ("[YAML.parse(''), YAML.parseAll('a: 1\\n---\\nb: 2')]", r#"[null,[{"a":1},{"b":2}]]"#),
    ];
    shop.expect_exactly(&session, &sound).await;
    let laughs = "let yaml = 'a0: &a0 [x]\\n'; for (let n = 1; n < 40; n++) yaml += `a${n}: &a${n} [*a${n - 1}, *a${n - 1}]\\n`; YAML.parse(yaml)";
    let caught = [
        ("YAML.parse('a: [1')", "line 1"),
        ("YAML.parse('a: 1\\n---\\nb: 2')", "YAML.parseAll"),
        ("YAML.parse('a: !Ref b')", "!Ref"),
        ("try { YAML.parse('a: 1\\na: 2') } catch (e) { text(/duplicate/.test(e) && !/Options/.test(e)) }", "true"),
        (laughs, "SyntaxError: YAML.parse"),
    ];
    shop.expect_caught(&session, &caught).await;
}

#[tokio::test]
async fn html_and_xml_are_queried_as_in_a_browser() {
    let (_server, shop, session) = open().await;
    let html = r#"<title> A  b </title><table id=1><tr><td class="x y" data-row-id=7>a &amp; <b>b</b><td><a HREF="/?a>b">c</a></table><script>"<td>"</script>"#;
    let xml = r#"\n<?xml version="1.0"?><rss xmlns:dc="urn:dc"><item xml:lang="en"><pubDate>1</pubDate><dc:creator><![CDATA[<A>]]></dc:creator></item><!-- <item/> --><item/></rss>"#;
    for (text, kind, expression, value) in [
        (html, "html", "doc.querySelectorAll('tr > td').map(cell => cell.textContent)", r#"["a & b","c"]"#),
        (
            html,
            "html",
            "[doc.title, doc.querySelector('a').href, doc.querySelector('p'), doc.getElementById('1').rows[0].cells.length]",
            r#"["A b","/?a>b",null,2]"#,
        ),
        (
            html,
            "html",
            "const td = doc.querySelector('b').closest('.y'); [td.tagName, td.dataset, td.innerHTML, td === doc.querySelector('td')]",
            r#"["TD",{"rowId":"7"},"a &amp; <b>b</b>",true]"#,
        ),
        (
            "<base href=//a.test/b/><p> One <b>two</b></p><script>x</script><table><tr><td>1<td colspan=2>2<tr><td>3</table><select><option>a<option selected>b</select>",
            "html",
            "const {rows} = doc.querySelector('table'); rows[1].remove(); [doc.querySelector('p').innerText, doc.querySelector('table').innerText, doc.querySelector('table').rows.length, rows[0].cells[1].colSpan, doc.querySelector('select').value, Node.TEXT_NODE]",
            r#"["One two","1\t2",1,2,"b",3]"#,
        ),
        (html, "html", "doc.querySelector('script').remove(); doc.body.textContent", "a & bc"),
        (
            xml,
            "xml",
            "[doc.querySelectorAll('item').length, doc.querySelector('pubDate').textContent, doc.querySelector('pubdate')]",
            r#"[2,"1",null]"#,
        ),
        (
            xml,
            "xml",
            "[doc.getElementsByTagName('dc:creator')[0].textContent, doc.querySelector('rss > item').getAttribute('xml:lang')]",
            r#"["<A>","en"]"#,
        ),
        (xml, "xml", "doc.querySelector('creator').outerHTML", "<dc:creator>&lt;A&gt;</dc:creator>"),
    ] {
        let source = format!("const doc = new DOMParser().parseFromString(`{text}`, 'text/{kind}'); {expression}");
        shop.expect_exactly(&session, &[(&source, value)]).await;
    }
    let caught = [
        ("new DOMParser().parseFromString('<a><b></a>', 'application/xml')", "the XML is not valid"),
        ("new DOMParser().parseFromString('<a>'.repeat(1e5), 'text/xml')", "nested more than 1000 deep"),
        ("new DOMParser().parseFromString('', 'text/html').querySelector('a:contains(b)')", "is not a selector"),
    ];
    shop.expect_caught(&session, &caught).await;
}

#[tokio::test]
async fn gzip_round_trips_and_every_format_stays_within_the_memory_limit() {
    let server = Server::start(&[]).await;
    let session =
        server.client().await.session().limits(Limits::default().memory_bytes(32 << 20)).open().await.unwrap();
    let zlib = "import zlib, {gzipSync, gunzipSync} from 'node:zlib';";
    let page = "new DOMParser().parseFromString('<p>a</p>'.repeat(4000), 'text/html')";
    for (source, part) in [
        (format!("{zlib} return gunzipSync(gzipSync('é'.repeat(99))).toString().length + 0.5"), "99.5"),
        (
            format!(
                "{zlib} zlib.gunzipSync(Buffer.from('H4sIAAAAAAAAA8vIBACsKpPYAgAAAA==', 'base64')).toString() + '!'"
            ),
            "hi!",
        ),
        (format!("{zlib} gunzipSync(gzipSync('a'.repeat(99)).subarray(0, 15))"), "Error: gunzipSync"),
        (
            format!("{zlib} gunzipSync(Buffer.concat(Array(40).fill(gzipSync(new Uint8Array(1e6)))))"),
            "memory limit of 32 MiB",
        ),
        (
            format!(
                "let count = 0; for (let n = 0; n < 60; n++) count += {page}.querySelector('p').textContent.length; count + 0.5"
            ),
            "60.5",
        ),
        (format!("Array.from({{length: 60}}, () => {page})"), "memory limit"),
    ] {
        assert_has(said(&session, &source).await, part);
    }
}
