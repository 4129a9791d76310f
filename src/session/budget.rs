//! Truncates an outcome's content to a number of tokens, with the notices that Codex's models are used to.

use cellhost_frames::{BYTES_PER_TOKEN, Content, text::ends, wav_duration};

use super::output::OutputBuffer;

const AUDIO_MILLIS_PER_TOKEN: u128 = 100;

pub const DEFAULT_BUDGET: TokenBudget = TokenBudget(10_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBudget(usize);

impl From<u64> for TokenBudget {
    fn from(tokens: u64) -> Self {
        Self(tokens.try_into().unwrap_or(usize::MAX))
    }
}

impl TokenBudget {
    pub fn tokens(self) -> u64 {
        self.0 as u64
    }
    pub(super) fn bytes(self) -> usize {
        self.0.saturating_mul(BYTES_PER_TOKEN)
    }
}

impl OutputBuffer {
    pub fn render(mut self, budget: Option<TokenBudget>) -> Vec<Content> {
        let notes = self.take_notes();
        let (kept, notice) = self.into_parts();
        let count = kept.len();
        let mut items = match budget {
            None => kept,
            Some(TokenBudget(tokens)) if kept.iter().all(|item| text_of(item).is_some()) => fit_text(kept, tokens),
            Some(TokenBudget(tokens)) => fit_mixed(kept, tokens),
        };
        if let Some((position, notice)) = notice {
            // If items were merged or left out, the gap's position is no longer valid, so its notice goes first.
            items.insert(if items.len() == count { position } else { 0 }, notice);
        }
        items.extend(notes);
        items
    }
}

pub(super) fn text_of(item: &Content) -> Option<&str> {
    if let Content::Text(text) = item { Some(text) } else { None }
}

fn tokens(text: &str) -> usize {
    text.len().div_ceil(BYTES_PER_TOKEN)
}

/// Truncates `text`, which must be longer than `budget`.
fn cut(text: &str, budget: usize) -> String {
    let half = budget * BYTES_PER_TOKEN / 2;
    let (head, tail) = ends(text, half, half);
    format!("{head}…{} tokens truncated…{tail}", tokens(text) - budget)
}

fn fit_text(items: Vec<Content>, budget: usize) -> Vec<Content> {
    let texts: Vec<_> = items.iter().filter_map(text_of).skip_while(|text| text.is_empty()).collect();
    let size = texts.iter().map(|text| text.len() + 1).sum::<usize>().saturating_sub(1);
    if size.div_ceil(BYTES_PER_TOKEN) <= budget {
        return items;
    }
    let joined = texts.join("\n");
    vec![Content::Text(format!(
        "Warning: truncated output (original token count: {})\nTotal output lines: {}\n\n{}",
        tokens(&joined),
        joined.lines().count(),
        cut(&joined, budget)
    ))]
}

fn fit_mixed(items: Vec<Content>, mut left: usize) -> Vec<Content> {
    let (mut kept, mut omitted_texts, mut omitted_audio) = (Vec::new(), 0, 0);
    for item in items {
        let cost = match &item {
            Content::Text(text) if text.is_empty() => continue,
            Content::Text(text) => tokens(text),
            Content::Image { .. } | Content::Note(_) => 0,
            Content::Audio { url } => wav_duration(url)
                .map_or(tokens(url), |length| length.as_nanos().div_ceil(AUDIO_MILLIS_PER_TOKEN * 1_000_000) as usize),
        };
        match item {
            item if cost <= left => {
                left -= cost;
                kept.push(item);
            }
            Content::Text(_) if left == 0 => omitted_texts += 1,
            Content::Text(text) => kept.push(Content::Text(cut(&text, std::mem::take(&mut left)))),
            _ => omitted_audio += 1,
        }
    }
    let omissions = [(omitted_texts, "text"), (omitted_audio, "audio")].into_iter().filter(|&(count, _)| count > 0);
    kept.extend(omissions.map(|(count, kind)| Content::Text(format!("[omitted {count} {kind} items ...]"))));
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use cellhost_frames::Detail;

    fn check(items: &[&str], budget: u64, expected: &[&str]) {
        let item = |text: &&str| match *text {
            "IMAGE" => Content::Image { url: "data:,".into(), detail: Detail::High },
            "AUDIO" => Content::Audio { url: "data:,twenty letters".into() },
            text => Content::Text(text.into()),
        };
        let mut unread = OutputBuffer::default();
        items.iter().map(item).for_each(|item| unread.append(item));
        assert_eq!(unread.render(Some(budget.into())), expected.iter().map(item).collect::<Vec<_>>());
    }

    #[test]
    fn text_that_fits_is_untouched() {
        check(&["", "one", "four"], 2, &["", "one", "four"]);
        check(&["x"], u64::MAX, &["x"]);
    }

    #[test]
    fn text_is_joined_and_cut_between_characters() {
        let header = "Warning: truncated output (original token count: 4)\nTotal output lines: 2\n\n";
        check(&["€€€", "€€"], 2, &[&format!("{header}€…2 tokens truncated…€")]);
    }

    #[test]
    fn media_is_budgeted_in_order() {
        check(
            &["1234", "AUDIO", "IMAGE", "", "abcdefghijkl", "late"],
            2,
            &["1234", "IMAGE", "ab…2 tokens truncated…kl", "[omitted 1 text items ...]", "[omitted 1 audio items ...]"],
        );
    }
}
