//! A tool's own words, made fit for a declaration.

const SUMMARY_BYTES: usize = 160;

/// The first sentence after any heading, or the start of it.
pub fn summary(description: &str) -> &str {
    let mut text = description.trim();
    while let Some((_, below)) = text.split_once('\n').filter(|_| text.starts_with('#')) {
        text = below.trim_start();
    }
    let text = text[..text.floor_char_boundary(SUMMARY_BYTES)].split("\n\n").next().unwrap_or_default();
    // Neither "e.g." nor "1." ends a sentence.
    let ends_sentence = |&at: &usize| {
        let word = text[..at].rsplit(char::is_whitespace).next().unwrap_or_default();
        text[at + 1..].starts_with(char::is_whitespace)
            && word.len() > 1
            && word.as_bytes().iter().rev().nth(1) != Some(&b'.')
    };
    text.match_indices('.').map(|(at, _)| at).find(ends_sentence).map_or(text, |end| &text[..=end])
}

/// On one line, the text can close neither the comment nor a Markdown fence around it.
pub fn comment(text: &str) -> Option<String> {
    let words: Vec<_> =
        text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
    // `tsc` obeys `@ts-expect-error` in any comment.
    (!words.is_empty()).then(|| format!("/** {} */", words.join(" ").replace("*/", "*\\/").replace("@ts-", "\\@ts-")))
}
