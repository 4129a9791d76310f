//! The notes for what a script was told and has ignored: "there is more", "this failed" or "this was not called".

use std::mem::take;

use rquickjs::{Object, Result, Value};

use crate::{
    cell, definitions,
    slip_table::{Signal, Unread},
    values::lossy,
};

/// All names here are in lower case and without `_`.
const MORE: [&str; 3] = ["hasmore", "hasnext", "hasnextpage"];
/// Many tools give one of these even on their last page, so it proves nothing. To read one is to think of pages.
const CURSORS: [&str; 7] =
    ["cursor", "nextcursor", "nextpage", "nextpagetoken", "nexttoken", "nextoffset", "totalcount"];
const SUCCESS: [&str; 2] = ["ok", "success"];
/// A script that passes one of these has thought about pages.
const PAGING: [&str; 9] = ["limit", "page", "pagesize", "perpage", "offset", "cursor", "maxresults", "top", "first"];
/// A script that tests or prints the failure's other fields learns of it too.
const USES_OF_AN_ERROR: [&str; 6] = [".error)", ".error ", ".errors", ".reason)", ".reason ", ".message)"];
/// A result with more fields is a record, and no envelope.
const MOST_FIELDS: usize = 12;

fn folded(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// `result` has just been parsed, so that it has only data properties.
pub fn see_result(tool: usize, result: &Object<'_>) -> Result<()> {
    let mut found = Vec::new();
    let mut has_pages = false;
    for member in result.props::<rquickjs::String<'_>, Value<'_>>().take(MOST_FIELDS) {
        let (name, value) = member?;
        let Some(is_true) = value.as_bool() else { continue };
        let field = lossy(&name)?;
        let name = folded(&field);
        has_pages |= MORE.contains(&&*name);
        if is_true && MORE.contains(&&*name) {
            found.push(Unread { tool, field, signal: Signal::MorePages });
        } else if !is_true && SUCCESS.contains(&&*name) {
            found.push(Unread { tool, field, signal: Signal::Failure });
        }
    }
    cell::with(|cell| {
        let unread = &mut cell.slips.unread;
        // Only the latest page counts.
        unread.retain(|earlier| !(has_pages && earlier.tool == tool && earlier.signal == Signal::MorePages));
        found.retain(|new| !unread.contains(new));
        unread.extend(found);
    });
    Ok(())
}

pub fn see_refusal(refusal: &str) {
    cell::with(|cell| _ = cell.slips.unseen_refusal.get_or_insert_with(|| refusal.into()));
}

/// For a script that has succeeded, and so has caught the error.
pub fn swallowed_refusal() -> Option<String> {
    let refusal =
        cell::with(|cell| cell.slips.unseen_refusal.take().filter(|_| !cell.source.code.contains(".delivery")))?;
    Some(format!("The script caught this error and did not print it: {refusal}"))
}

/// The model sees a field that is printed.
pub fn see_printed(line: &str) {
    cell::with(|cell| {
        let is_printed = |field: &str| line.contains(&format!("{field}\":")) || line.contains(&format!("{field}:"));
        cell.slips.unread.retain(|unread| !is_printed(&unread.field));
        cell.slips.unseen_refusal.take_if(|_| line.contains("was not called"));
    });
}

pub fn notes() -> Vec<String> {
    let (mut unread, code) = cell::with(|cell| (take(&mut cell.slips.unread), cell.source.code.clone()));
    if unread.is_empty() {
        return Vec::new();
    }
    let facts = super::facts();
    let reads = |names: &[&str]| facts.fields().any(|field| names.contains(&&*folded(field)));
    let sets_paging = facts.keys().any(|key| PAGING.contains(&&*folded(key)));
    // Any other script may want just a sample.
    let counts_or_adds = [".length", ".reduce(", "+="].iter().any(|sign| code.contains(sign));
    unread.retain(|unread| match unread.signal {
        Signal::MorePages => counts_or_adds && !(reads(&MORE) || reads(&CURSORS) || sets_paging),
        Signal::Failure => !(reads(&SUCCESS) || USES_OF_AN_ERROR.iter().any(|usage| code.contains(usage))),
    });
    unread.dedup_by_key(|unread| (unread.tool, unread.signal));
    unread.iter().filter_map(note).collect()
}

fn note(Unread { tool, field, signal }: &Unread) -> Option<String> {
    let tool = definitions::name(*tool)?;
    Some(match signal {
        Signal::MorePages => format!(
            "The last result of tools.{tool} has `{field}: true`, and the script never reads that. It has seen only a part \
             of the items: fetch the further pages."
        ),
        Signal::Failure => format!(
            "A result of tools.{tool} has `{field}: false`, and the script never reads that. The call did not throw, but \
             it seems not to have worked."
        ),
    })
}
