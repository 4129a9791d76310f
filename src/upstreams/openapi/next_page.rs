//! Turns the `Link` to an answer's next page into the input that fetches it. The link itself is never followed, so the
//! next page passes the same rules and checks as any call.

use std::{borrow::Cow, collections::BTreeMap};

use cellhost_frames::HttpHead;
use hyper::header::LINK;
use nom_language::error::VerboseError;
use nom_rfc8288::complete::{LinkData, link_lenient};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use url::Url;

use super::{
    answer::Answer,
    long_numbers,
    operation::Operation,
    parameter::{Parameter, Place, Shape, Style},
    request::{Request, parse_input},
};

const MOST_MARKS: usize = 64;
const POSITIONS: [&str; 10] =
    ["page", "offset", "cursor", "after", "before", "start", "skip", "since", "marker", "token"];
const OUT_OF_REACH: &str = "has a next page, but the operation's parameters cannot ask for it. The script has seen only a \
                            part of the items: narrow the query.";

/// Tells the script which page this answer is, and how to get the next. `sent` is the URL that `input` gave.
pub fn describe(head: &mut HttpHead, operation: &Operation, input: Option<&str>, sent: &Url, answer: &Answer) {
    head.page = marks_of(sent);
    let Some(link) = next_link(answer) else { return };
    let next = input_for(operation, input, sent, &link);
    let request = next.as_deref().and_then(|next| Request::of(operation, Some(next)).ok());
    let request = request.filter(|request| leads_as_far(&request.url, sent, &link));
    head.next_page = request.map(|request| marks_of(&request.url)).unwrap_or_default();
    head.next_page.retain(|mark| !head.page.contains(mark));
    if !head.next_page.is_empty() {
        head.next = next.map(|next| answer.secrets.hide_in_json(&next).into());
    } else if link != answer.url {
        head.remark = Some(OUT_OF_REACH.into());
    }
}

/// Whether `next` goes where the link does. If the link has a new parameter that the operation lacks, that may be the
/// cursor, so one that the operation has must name a position too. GitHub gives both `page` and `after`.
fn leads_as_far(next: &Url, sent: &Url, link: &Url) -> bool {
    let has = |url: &Url, pair: &(Cow<'_, str>, Cow<'_, str>)| url.query_pairs().any(|own| own == *pair);
    let is_position = |name: &str| {
        let name = name.to_lowercase();
        POSITIONS.iter().any(|word| name.contains(word)) && !name.contains("size") && !name.starts_with("per")
    };
    let new: Vec<_> = link.query_pairs().take(MOST_MARKS).filter(|pair| !has(sent, pair)).collect();
    let is_carried = |name: &str| next.query_pairs().any(|(own, _)| own == name);
    next.path() != sent.path()
        || new.iter().all(|(name, _)| is_carried(name))
        || new.iter().any(|(name, _)| is_carried(name) && is_position(name))
}

/// One for the path, and one for each parameter on that path. They are digests, because a URL may hold a key.
fn marks_of(url: &Url) -> Vec<u64> {
    let mark = |parameter: &str| {
        let digest = Sha256::new_with_prefix(url.path()).chain_update("?").chain_update(parameter).finalize();
        // A Number holds 53 bits, and a turn's results pass through Codex.
        digest.first_chunk().copied().map_or(0, u64::from_le_bytes) >> 11
    };
    // The values of a list count as one parameter.
    let mut parameters = BTreeMap::<_, String>::new();
    for piece in url.query().into_iter().flat_map(|query| query.split('&')) {
        *parameters.entry(piece.split('=').next()).or_default() += piece;
    }
    let mut marks: Vec<_> = parameters.values().take(MOST_MARKS).map(|parameter| mark(parameter)).collect();
    marks.push(mark(""));
    marks
}

fn next_link(answer: &Answer) -> Option<Url> {
    let is_next = |link: &LinkData<'_>| {
        let relations = link.params.iter().find(|parameter| parameter.key.eq_ignore_ascii_case("rel"));
        let relations = relations.and_then(|relations| relations.val.as_deref()).unwrap_or_default();
        relations.split_whitespace().any(|relation| relation.eq_ignore_ascii_case("next"))
    };
    answer.headers.get_all(LINK).iter().find_map(|header| {
        let text = String::from_utf8_lossy(header.as_bytes());
        let links = link_lenient::<VerboseError<&str>>(&text).ok()?;
        answer.url.join(links.into_iter().flatten().find(is_next)?.url).ok()
    })
}

/// What the link does not change stays as the script wrote it.
fn input_for(operation: &Operation, input: Option<&str>, sent: &Url, link: &Url) -> Option<String> {
    let mut input = parse_input(input).ok()?;
    for parameter in &operation.parameters {
        let value_in = |url| match parameter.place {
            Place::Query => in_query(parameter, url),
            Place::Path => in_path(operation, parameter, url),
            Place::Header | Place::Cookie => None,
        };
        match value_in(link) {
            // Another page is another request.
            _ if parameter.is_idempotency_key() => _ = input.shift_remove(&parameter.key),
            value if value == value_in(sent) => {}
            Some(value) => _ = input.insert(parameter.key.clone(), value),
            None if parameter.is_required => {}
            None => _ = input.shift_remove(&parameter.key),
        }
    }
    Some(long_numbers::json_of(&input.into()))
}

fn in_query(Parameter { name, encoding, shape, .. }: &Parameter, url: &Url) -> Option<Value> {
    let texts: Vec<_> = url.query_pairs().filter(|(key, _)| key == name).map(|(_, text)| text).collect();
    match (shape, encoding.style) {
        (_, Style::Json) => serde_json::from_str(&long_numbers::protect(texts.first()?)).ok(),
        (Shape::Object(members), style) => {
            let member = |(key, text): (Cow<'_, str>, Cow<'_, str>)| {
                let key = match style {
                    Style::DeepObject => key.strip_prefix(name)?.strip_prefix('[')?.strip_suffix(']')?,
                    _ => members.get_key_value(&*key)?.0,
                };
                Some((key.to_owned(), value_of(members.get(key).unwrap_or(&Shape::Text), &text)))
            };
            let found: Map<_, _> = url.query_pairs().filter_map(member).collect();
            (!found.is_empty()).then_some(found.into())
        }
        (Shape::List(item), Style::Form(between)) if !encoding.explodes => {
            let between = percent_decode_str(between).decode_utf8_lossy();
            Some(texts.first()?.split(&*between).map(|text| value_of(item, text)).collect())
        }
        (Shape::List(item), _) => (!texts.is_empty()).then(|| texts.iter().map(|text| value_of(item, text)).collect()),
        _ => Some(value_of(shape, texts.last()?)),
    }
}

/// `None` unless the URL ends in the operation's path. GitHub's links have another path, which means the same.
fn in_path(operation: &Operation, parameter: &Parameter, url: &Url) -> Option<Value> {
    let template = operation.path.split('?').next()?.trim_matches('/');
    let mut segments = url.path().trim_end_matches('/').rsplit('/');
    let (mut found, mut has_fixed_part) = (None, false);
    for expected in template.rsplit('/') {
        let segment = percent_decode_str(segments.next()?).decode_utf8_lossy();
        match expected.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            Some(name) if name == parameter.name => found = Some(value_of(&parameter.shape, &segment)),
            _ if expected.contains('{') => {}
            _ if expected == segment => has_fixed_part = true,
            _ => return None,
        }
    }
    found.filter(|_| has_fixed_part && parameter.encoding.style == Style::Simple)
}

fn value_of(shape: &Shape, text: &str) -> Value {
    let is_literal = |_: &Value| text.starts_with(|c: char| c.is_ascii_digit() || "-tf".contains(c));
    let literal = || serde_json::from_str(&long_numbers::protect(text)).ok().filter(is_literal);
    matches!(shape, Shape::Literal).then(literal).flatten().unwrap_or_else(|| text.into())
}
