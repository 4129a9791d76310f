//! Patterns in which `*` stands for any text.

pub fn is_match(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text_and_the_rest_must_match_whole() {
        let matching = ["*", "gh/*", "*/is*/*e", "gh/issues/create*"];
        for pattern in matching.into_iter().chain(["gh/issues", "*create*create", "gh/issues/creat*te"]) {
            assert_eq!(super::is_match(pattern, "gh/issues/create"), matching.contains(&pattern), "{pattern}");
        }
    }
}
