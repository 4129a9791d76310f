//! Repairs a source whose line breaks are a literal `\n`, as a model writes when it escapes its script once too often.

use super::parses;

/// `None` if the source needs no such repair.
pub fn with_real_line_breaks(written: &str, is_valid: bool) -> Option<String> {
    if !written.contains("\\n") || is_valid && !has_code_in_a_comment(written) {
        return None;
    }
    let with_breaks = with_breaks_outside_literals(written);
    let mut candidates = unescaped(written).into_iter().chain([with_breaks.clone()]);
    let sound = candidates.find(|repaired| repaired != written && parses(repaired));
    // The source has another mistake too, which its backslashes would hide.
    sound.or((!is_valid && !written.trim().contains('\n') && with_breaks.contains('\n')).then_some(with_breaks))
}

/// A single line such as `// Sum\ntext(sum())` is valid, and does nothing.
fn has_code_in_a_comment(written: &str) -> bool {
    let rest = || written.split_once("//")?.1.split_once("\\n");
    !written.trim().contains('\n')
        && rest().is_some_and(|(_, code)| code.contains('('))
        && with_breaks_outside_literals(written) != written
}

/// The whole source as the contents of a JSON string, whose quotes may or may not be escaped.
fn unescaped(written: &str) -> Option<String> {
    let (mut code, mut characters) = (String::new(), written.trim().chars());
    while let Some(c) = characters.next() {
        code.push(match c {
            '\n' => return None,
            '\\' => match characters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                same @ ('\\' | '"') => same,
                _ => return None,
            },
            other => other,
        });
    }
    Some(code)
}

/// Leaves the escapes in strings, templates and regular expressions as they are.
fn with_breaks_outside_literals(written: &str) -> String {
    let (mut code, mut characters) = (String::new(), written.chars().peekable());
    let (mut closing, mut is_in_comment) = (None, false);
    while let Some(c) = characters.next() {
        match (c, closing) {
            ('\\', Some(_)) => {
                code.push(c);
                code.extend(characters.next());
                continue;
            }
            ('\\', None) => match characters.next_if(|next| matches!(next, 'n' | 'r' | 't')) {
                Some('n') => code.push('\n'),
                Some(_) => code.push(' '),
                None => code.push(c),
            },
            _ => {
                if closing.is_some() {
                    closing.take_if(|closing| *closing == c);
                } else if c == '/' && characters.peek() == Some(&'/') {
                    is_in_comment = true;
                } else if !is_in_comment && (matches!(c, '"' | '\'' | '`') || c == '/' && expects_value(&code)) {
                    closing = Some(c);
                }
                code.push(c);
            }
        }
        is_in_comment &= !code.ends_with('\n');
    }
    code
}

/// Whether a slash after this code starts a regular expression.
fn expects_value(code: &str) -> bool {
    code.trim_end().ends_with(['(', ',', '=', ':', '[', '!', '&', '|', '?', '>'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_escapes_that_stand_for_line_breaks_go() {
        for (written, repaired) in [
            (r#"f(\"a\\nb\");\n\tg()"#, Some("f(\"a\\nb\");\n\tg()")),
            (r#"f("a\nb", /\d\n/);\ng()"#, Some("f(\"a\\nb\", /\\d\\n/);\ng()")),
            (r"// it's one\nf('\n')", Some("// it's one\nf('\\n')")),
            ("f()\\n\ng()", Some("f()\n\ng()")),
            (r#"f("http://a\n", g())"#, None),
            (r"f() // ends in \n", None),
            (r"f(\n", Some("f(\n")),
        ] {
            assert_eq!(with_real_line_breaks(written, parses(written)).as_deref(), repaired, "{written}");
        }
    }
}
