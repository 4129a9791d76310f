//! A Markdown fence around a whole source. No such source is working JavaScript.

const LANGUAGES: [&str; 5] = ["javascript", "js", "mjs", "typescript", "ts"];

/// Puts spaces in the fence's place, so that the code stays where it is.
pub fn blank(mut source: String) -> String {
    if let Some((start, end)) = inside(&source) {
        let is_break = |c: char| matches!(c, '\n' | '\r');
        let head: String = source[..start].chars().map(|c| if is_break(c) { c } else { ' ' }).collect();
        source.truncate(end);
        source.replace_range(..start, &head);
    }
    source
}

fn inside(source: &str) -> Option<(usize, usize)> {
    let fenced = source.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}');
    let mark = fenced.chars().next().filter(|mark| matches!(mark, '`' | '~'))?;
    let opened = fenced.trim_start_matches(mark);
    let fence = Some(&fenced[..fenced.len() - opened.len()]).filter(|fence| fence.len() >= 3)?;
    let mut body = opened.trim_end().strip_suffix(fence)?;
    // A longer closing fence has a line to itself. After code, those marks end a template literal.
    if body.trim_end_matches(mark).trim_end_matches(' ').ends_with(['\n', '\r']) {
        body = body.trim_end_matches(mark);
    }
    let first_line = &body[..body.find(['\n', '\r']).unwrap_or(body.len())];
    let mut words = first_line.split_whitespace();
    let is_language = words.next().is_none_or(|word| !word.contains(['(', ';', '=']));
    let is_label = first_line.len() < body.len()
        && is_language
        && words.next().is_none_or(|word| word.contains("=\"") || word.starts_with('{'));
    let language = LANGUAGES.into_iter().find(|language| {
        first_line.strip_prefix(language).is_some_and(|rest| rest.starts_with(' ') || rest.starts_with("\\n"))
    });
    let start = source.len() - opened.len();
    Some((start + if is_label { first_line } else { language.unwrap_or_default() }.len(), start + body.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_fence_goes() {
        for (source, code) in [
            ("```js\nf()\n```", "     \nf()\n"),
            ("\u{FEFF}\r\n~~~~ ts title=\"a\"\r\nf(`a`)\r\n~~~~~\r\n", " \r\n                 \r\nf(`a`)\r\n"),
            ("```js f()```", "      f()"),
            ("```js let a = 1\n```", "      let a = 1\n"),
            ("```\nf`a````", "   \nf`a`"),
            ("```js\nf()", "```js\nf()"),
            ("~~~x", "~~~x"),
        ] {
            assert_eq!(blank(source.into()), code);
        }
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn lines_keep_their_numbers(source in "[ \n]?`{0,4}[`~é\n (]{0,12}x[`é\n]{0,4}`{0,4}") {
            let line_of_x = |text: &str| text.find('x').map(|at| text[..at].matches('\n').count());
            let line = line_of_x(&blank(source.clone()));
            prop_assert!(line.is_none() || line == line_of_x(&source));
        }
    }
}
