//! Valid JavaScript that hardly ever does what a script wants gets a note, and its right form gets none.

use crate::{
    slips::open,
    support::{assert_has, said},
};

/// Each row has a slip, a part of its note, and the same script when it is right.
async fn check(rows: &[(&str, &str, &str)]) {
    let (_server, _shop, session) = open().await;
    for (slip, part, sound) in rows {
        let told = said(&session, slip).await;
        assert_has(told.split_once("[Note: ").unwrap_or_else(|| panic!("{slip} => {told}")).1, part);
        let told = said(&session, sound).await;
        assert!(!told.contains("[Note: ") && !told.contains("Error"), "{sound} => {told}");
    }
}

#[tokio::test]
async fn numbers_and_their_digits_are_not_the_same() {
    let rows = |rest| format!("const [a, b] = CSV.parse('n\\n9\\n10.5').map(row => row.n); {rest}");
    check(&[
        (&rows("0 + a + b"), r#"`0 + "9"` joined"#, &rows("[0 + Number(a), `${a}${1}`, '0' + 5, 'n' + 1]")),
        (
            &rows("a > b"),
            r#""9" and "10.5" were compared as text"#,
            &rows("[+a > +b, a > 5, '09' < '10', '2024-1' < '2024-02']"),
        ),
        (&rows("[{n: 9}].find(x => x.n === a) ?? 0"), "number 9 with the string", &rows("[9 == a, 8 === a]")),
        (&rows("[9].includes(a)"), "did not match", &rows("[[8].includes(a), ['9'].indexOf(a)]")),
        (&rows("new Map([[a, 1]]).has(9)"), "did not match", &rows("new Map([[a, 1]]).get(8) ?? 0")),
        ("[10, 9].sort()", "put 10 before 9", "[[3, 1].sort(), ['10', '9'].sort(), [10, 9].sort((a, b) => a - b)]"),
        ("[1, 2].sort((a, b) => a > b)", "A comparator returned", "[1, 2].sort((a, b) => (a > b) - (a < b))"),
        ("['b', 'a'].sort((a, b) => a - b)", "returned NaN", "['2', '1'].sort((a, b) => a - b)"),
        ("'1,000,000'.replace(',', '')", "only the first", "['1,5'.replace(',', '.'), 'a:b:c'.replace(':', ' ')]"),
        ("parseFloat('1,200.50')", "as far as its comma", "[parseFloat('12.5 kg'), parseInt('1,2')]"),
        ("BigInt(2) === 2", "BigInt 2 was compared", "[BigInt(2) === 2n, 2n == 2, 2n === 3]"),
        ("BigInt(3) / BigInt(4) * 100", "gave 0", "let n = 123n; while (n > 0n) n /= 10n; 7n / 2n"),
    ])
    .await;
}

#[tokio::test]
async fn dates_collections_and_unparsed_text_are_not_what_they_seem() {
    check(&[
        (
            "'2024-01-01' < new Date()",
            "always false",
            "[new Date('2024-01-01') < new Date(), '1e3' > 5, undefined < 1]",
        ),
        ("new Date(5) === new Date(5)", "getTime()", "const now = new Date(5); [now === now, now === new Date(6)]"),
        ("new Date(1700000000).getFullYear()", "is in 1970", "[new Date(1700000000000), new Date(90_000)]"),
        ("text(`Due ${new Date('soon')}`)", "printed Invalid Date", "text('Invalid Date')"),
        ("text(`For ${{}}`)", "printed [object Object]", "text(Object.prototype.toString.call({}))"),
        ("Object.entries(new Map([[1, 2]]))", "find nothing", "Object.entries(Object.fromEntries(new Map([[1, 2]])))"),
        ("new Set([1]).length ?? 0", "has no `length`", "new Set([1]).size"),
        (
            "(await Promise.allSettled([{id: 1}]))[0].id ?? 0",
            "`.value.id`",
            "(await Promise.allSettled([1])).map(r => r.reason ?? r.value)",
        ),
        ("9 in [9]", "array.includes(9)", "3 in [9]"),
        ("'vip' in ['vip']", "array.includes(\"vip\")", "['vip' in {}, 'length' in ['length'], 0 in [0]]"),
        (
            "(await tools.ticket()).notes.a ?? 0",
            "Parse the text first",
            "const {notes} = await tools.ticket(); notes.text ?? notes",
        ),
        ("for (const row in [{id: 1}]) text(row.id ?? 0)", "for…of", "for (const row of [{id: 1}]) text(row.id)"),
    ])
    .await;
}

#[tokio::test]
async fn what_a_result_says_of_itself_must_be_read() {
    let page = "const page = await tools.echo({rows: [1], ['has' + '_more']: true});";
    let refused = "const done = await tools.echo(JSON.parse('{\"ok\": false}'));";
    let status = "const {status} = await tools.ticket();";
    let csv = r#"const csv = await tools.echo(`a,b\n1,${String.fromCharCode(34)}x, y${String.fromCharCode(34)}`);"#;
    let xml = "const xml = await tools.echo('<a>B &' + 'am' + 'p; C</a>');";
    let with = |start: &str, rest: &str| format!("{start} {rest}");
    check(&[
        (&with(page, "page.rows.length"), "`has_more: true`", &with(page, "[page.rows.length, page.has_more]")),
        (&with(page, "text(page.rows.length)"), "further pages", &with(page, "text(page.rows.length, page)")),
        (
            "await tools.remove({key: 1}).catch(() => 0)",
            "did not print it: tools.remove was",
            "await tools.remove({key: 1}).catch(e => e.message)",
        ),
        (&with(refused, "text('done')"), "`ok: false`", &with(refused, "done.ok")),
        (
            &with(status, "status === 'canceled'"),
            r#"Its values are: "open", "cancelled""#,
            &with(status, "status === 'open'"),
        ),
        (
            &with(status, "['done'].includes(status)"),
            "never is",
            &with(status, "['canceled', 'cancelled'].includes(status)"),
        ),
        (&with(csv, r"csv.split('\n').map(line => line.split(','))"), "Use CSV.parse", &with(csv, "CSV.parse(csv)")),
        (&with(xml, r"xml.match(/<a>(.*)<\/a>/)[1]"), "left `&amp;`", &with(xml, r"xml.match(/<a>(B).*<\/a>/)[1]")),
    ])
    .await;
}

#[tokio::test]
async fn a_field_that_the_script_expects_to_be_absent_gets_no_note() {
    let user = |rest| format!("const user = await tools.user().catch(error => ({{failed: true}})); {rest}");
    let page = |rest| {
        format!("const page = await tools.echo(JSON.parse('{{\"rows\": [1], \"by\": {{\"mail\": 1}}}}')); {rest}")
    };
    check(&[
        (&user("user.broken ? 0 : 1"), "`result.broken`", &user("user.failed ? 0 : 1")),
        (&user("user.Name === undefined"), "did you mean name?", &user("user.phone === undefined")),
        (
            &user("const {title = 'x'} = user; title"),
            "`result.title`",
            &user("const {name, title = name} = user; title"),
        ),
        (&page("page.mail ?? 0"), "`result.mail`", &page("page.mail ?? page.by?.mail ?? 0")),
        (&page("page.length ? 1 : 0"), "`result.length`", &page("page.length ? page : page.rows")),
    ])
    .await;
}
