//! Ranks tools against a few keywords, by BM25 over their names and descriptions.

use std::collections::HashMap;

const QUERY_WORDS: usize = 32;
/// A word of a tool's name counts as this many of its description.
const NAME_WEIGHT: f64 = 3.0;
/// BM25's usual k1 and b.
const SATURATION: f64 = 1.2;
const LENGTH_WEIGHT: f64 = 0.75;

/// The names and descriptions that share a word with the query, best first.
pub fn search<'a>(tools: &[(&'a str, &'a str)], query: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    let (mut terms, mut stem) = (HashMap::new(), String::new());
    for word in words(query).take(QUERY_WORDS) {
        let index = terms.len();
        terms.entry(stemmed(word, &mut stem).to_owned()).or_insert(index);
    }

    let (mut matching, mut total_length) = (Vec::new(), 0.0);
    let mut tools_with = [0.0; QUERY_WORDS];
    for &(name, description) in tools {
        let (mut counts, mut length) = ([0.0; QUERY_WORDS], 0.0);
        for (word, weight) in
            words(name).map(|word| (word, NAME_WEIGHT)).chain(words(description).map(|word| (word, 1.0)))
        {
            length += weight;
            terms.get(stemmed(word, &mut stem)).into_iter().for_each(|&term| counts[term] += weight);
        }
        total_length += length;
        tools_with.iter_mut().zip(counts).for_each(|(tools, count)| *tools += f64::from(count > 0.0));
        if counts.iter().any(|&count| count > 0.0) {
            matching.push(((name, description), counts, length));
        }
    }

    let population = tools.len() as f64;
    let rarities = tools_with.map(|with| ((population - with + 0.5) / (with + 0.5)).ln_1p());
    let mut ranked: Vec<_> = matching
        .into_iter()
        .map(|(tool, counts, length)| {
            let damping = SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * length * population / total_length);
            let score: f64 =
                counts.iter().zip(rarities).map(|(count, rarity)| rarity * count / (count + damping)).sum();
            (if tool.0 == query.trim() { f64::INFINITY } else { score }, tool)
        })
        .collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().map(|(_, tool)| tool)
}

/// Splits `listOpenPRs`, `getHTTPStatus`, `list_open` and prose alike. Scripts without spaces go by the character.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    let is_ideograph = |c: char| ('\u{2E80}'..='\u{D7A3}').contains(&c);
    std::iter::from_fn(move || {
        text = text.trim_start_matches(|c: char| !c.is_alphanumeric());
        let mut previous = text.chars().next()?;
        let ends_word = |&(at, c): &(usize, char)| {
            let starts_word = || text[at..].chars().skip(1).take(2).filter(|next| next.is_lowercase()).count() == 2;
            let before = std::mem::replace(&mut previous, c);
            !c.is_alphanumeric()
                || (c.is_uppercase() && (!before.is_uppercase() || starts_word()))
                || is_ideograph(c)
                || is_ideograph(before)
        };
        let end = text.char_indices().skip(1).find(ends_word).map_or(text.len(), |(at, _)| at);
        let word;
        (word, text) = text.split_at(end);
        Some(word)
    })
}

/// Makes one word of `create`, `creates`, `created` and `creating`, and of `entry` and `entries`.
fn stemmed<'a>(word: &str, buffer: &'a mut String) -> &'a str {
    buffer.clear();
    buffer.extend(word.chars().flat_map(char::to_lowercase));
    let plural = if buffer.ends_with("ss") || buffer.ends_with("us") { &[][..] } else { &["s"] };
    let mut stem = buffer.as_str();
    for endings in [plural, &["ing", "ed", "e"], &["y", "i"]] {
        let shorter = endings.iter().find_map(|ending| stem.strip_suffix(ending));
        stem = shorter.filter(|shorter| shorter.len() >= 2).unwrap_or(stem);
    }
    match stem.as_bytes() {
        [_, .., before, last] if before == last && last.is_ascii_alphabetic() => &stem[..stem.len() - 1],
        _ => stem,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_rare_words_weigh_most() {
        let tools = [
            ("notes__search", "Searches the notes, and can create an issue of one"),
            ("github__createIssue", "Opens a ticket in the repository"),
            ("github__list_issues", "Lists the tickets"),
            ("read_directory", "Lists the entries of a folder"),
            ("weather", "查询天气预报"),
            ("s3Run_getHTTPStatus", "By address"),
        ];
        let found = |query| search(&tools, query).map(|(name, _)| name).collect::<Vec<_>>();
        assert_eq!(found("creating issues"), ["github__createIssue", "notes__search", "github__list_issues"]);
        assert_eq!(found("the DIRECTORIES entry")[0], "read_directory");
        for query in ["running", "http", "statuses", "addresses"] {
            assert_eq!(found(query), ["s3Run_getHTTPStatus"], "{query}");
        }
        assert_eq!(found("天气"), ["weather"]);
        assert_eq!([found("zebra"), found("")], [[""; 0]; 2]);
    }
}
