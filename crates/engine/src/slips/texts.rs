//! The notes for text that a script has taken apart or put together wrongly.

use memchr::memmem;

use super::{add_note, garbled};
use crate::cell;

const ENTITIES: [&str; 6] = ["&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#39;"];
/// Each is what JavaScript prints for a value that has gone wrong, with what to tell the model.
const WORDS: [(&str, &str); 3] = [
    ("NaN", "a computation went wrong. A field may be missing, or a text may be no number"),
    ("[object Object]", "an object was turned into text. Print one of its fields, or use JSON.stringify"),
    ("Invalid Date", "a date could not be read. A field may be missing, or have another format"),
];

fn source_has(parts: &[&str]) -> bool {
    cell::with(|cell| parts.iter().any(|part| cell.source.code.contains(part)))
}

/// Call this before the script starts.
pub fn begin() {
    let splits_csv = source_has(&["split(\",\")", "split(',')"])
        && source_has(&["\\n"])
        && !source_has(&["CSV.", "'\"'", "\\\"", "/\"", "^\""]);
    let matches_markup = source_has(&["<\\/"]) && !source_has(&["DOMParser", "amp"]);
    cell::with(|cell| (cell.slips.splits_csv, cell.slips.matches_markup) = (splits_csv, matches_markup));
}

/// Call this with the JSON of each result and each loaded value.
pub fn see_json(json: &str) {
    if !cell::rules().catch_slips() {
        return;
    }
    // Text from outside has the word, so to print it need not be a slip.
    cell::with(|cell| cell.slips.has_read_nan = cell.slips.has_read_nan || has_word(json, "NaN"));
    if cell::with(|cell| cell.slips.splits_csv) && has_quoted_comma(json) {
        cell::with(|cell| cell.slips.splits_csv = false);
        add_note(
            "The script splits text at commas, and a result has a quoted field with a comma in it. Use CSV.parse(text).".into(),
        );
    }
}

/// Within a JSON string, the quotes of a CSV field are escaped.
fn has_quoted_comma(json: &str) -> bool {
    memmem::find_iter(json.as_bytes(), b"\\\"").any(|at| {
        let (before, after) = (&json[..at], &json[at + 2..]);
        let field = after.find('\\').map_or("", |end| &after[..end]);
        (before.ends_with(',') || before.ends_with("\\n")) && field.trim_matches(',').contains(',')
    })
}

/// Call this with each line that is printed, and each input that is sent.
pub fn see_outgoing(text: &str) {
    if cell::with(|cell| cell.slips.matches_markup)
        && !text.contains('<')
        && let Some(entity) = ENTITIES.iter().find(|entity| text.contains(**entity))
    {
        add_note(format!(
            "The script took text out of XML or HTML with a regular expression, and left `{entity}` in it. Use \
             `new DOMParser().parseFromString(text, \"text/xml\")` and `textContent`."
        ));
    }
}

/// `is_nan` says that one of the printed values was NaN itself.
pub fn see_printed(ctx: &rquickjs::Ctx<'_>, line: &str, is_nan: bool) {
    see_outgoing(line);
    for (word, advice) in WORDS.into_iter().filter(|(word, _)| has_word(line, word)) {
        let is_made_here = || garbled::has_garbled(ctx) && garbled::is_garbled(line);
        let may_be_data = source_has(&[word]) || word == "NaN" && cell::with(|cell| cell.slips.has_read_nan);
        let is_slip = match word {
            "NaN" => is_nan || !may_be_data || is_made_here(),
            "[object Object]" => is_made_here(),
            _ => !may_be_data && source_has(&["Date"]),
        };
        if is_slip {
            cell::with(|cell| cell.slips.has_printed_nan |= word != "[object Object]");
            add_note(format!("The script printed {word}, so {advice}."));
        }
    }
}

fn has_word(text: &str, word: &str) -> bool {
    // Base64 has the letters NaN by chance.
    let is_letter = |at: Option<usize>| at.and_then(|at| text.as_bytes().get(at)).is_some_and(u8::is_ascii_alphabetic);
    let stands_alone = |at: usize| !is_letter(at.checked_sub(1)) && !is_letter(Some(at + word.len()));
    text.contains(word) && (word.starts_with('[') || memmem::find_iter(text.as_bytes(), word).any(stands_alone))
}
