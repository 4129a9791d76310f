//! Splits names and prose into the words that a search compares.

/// Words that say nothing about what a tool does. Verbs such as `get` and `list` are not among them.
const STOP_WORDS: &str = "a able about also am an and any anything are as at be because been being but by can could d \
    did do does doing for from give had has have having he hello help her here hey hi him his how i if in interested \
    into is it its just know let like ll looking m me my myself need of on or our please possible provide re really s \
    she should so some something specific specifically such sure t tell than that the their them then there these \
    they this those to too us ve very want was we were what when where which while who whom why will with would you \
    your yourself";

pub fn stop_words() -> impl Iterator<Item = &'static str> {
    STOP_WORDS.split(' ')
}

/// Splits `listOpenPRs`, `getHTTPStatus`, `list_open` and prose alike. Scripts without spaces go by the character.
pub fn words(mut text: &str) -> impl Iterator<Item = &str> {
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
