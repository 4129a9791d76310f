//! What the benchmarks' tools return.

use serde_json::{Value, json};

const WORDS: [&str; 11] =
    ["river", "Budget", "of", "lantern", "the", "quarterly", "signal", "harvest", "and", "Northern", "copper"];

/// A fixed number below `limit` that looks unrelated to `seed`.
fn scatter(seed: usize, limit: usize) -> usize {
    (seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) % limit
}

fn phrase(seed: usize, words: usize) -> String {
    (0..words).map(|word| WORDS[scatter(seed * 31 + word * word, WORDS.len())]).collect::<Vec<_>>().join(" ")
}

/// About 100 bytes each.
pub fn records(count: usize) -> Value {
    let record = |id: usize| {
        let (title, owner) = (format!("Record {id}, with a title of the usual length"), format!("user{}", id % 50));
        json!({ "id": id, "title": title, "owner": owner, "open": id.is_multiple_of(2) })
    };
    (0..count).map(record).collect()
}

pub fn csv() -> Value {
    let row = |n| {
        let (city, units, cents) = (WORDS[scatter(n, WORDS.len())], 1 + n % 7, scatter(n + 1, 10_000));
        format!("{n},\"{}, {}\",{city},{units},{cents}\n", phrase(n, 3), phrase(n + 1, 2))
    };
    format!("id,product,city,units,cents\n{}", (0..18_000).map(row).collect::<String>()).into()
}

pub fn log() -> Value {
    let line = |n: usize| {
        let (address, status) = (scatter(n, 250), [200, 200, 304, 200, 404, 200, 500][n % 7]);
        let request = format!("GET /{}/{n}?page={} HTTP/1.1", ["cart", "items", "users"][n % 3], n % 9);
        format!("10.0.{}.{address} [07/May/2026:09:{:02}:00 +0000] \"{request}\" {status} 512\n", n % 4, n % 60)
    };
    (0..12_000).map(line).collect::<String>().into()
}

/// Like most real text, it has characters beyond Latin-1.
pub fn page() -> Value {
    let section = |n| {
        let [title, link, body] = [3, 2, 16].map(|words| phrase(n, words));
        format!("<h2>{title}</h2><!-- {n} -->\n<p class=\"body\">{body} \u{2014} <a href=\"/{n}\">{link}</a></p>\n")
    };
    (0..5000).map(section).collect::<String>().into()
}
