//! How cellhost's own rules cut output to a budget: media count too, and the notices are paid from the budget.

use cellhost_frames::{BYTES_PER_TOKEN, Content};

use super::{
    budget::{TokenBudget, text_of},
    output::OutputBuffer,
};

/// What an image or a clip counts for, besides its size. A model is charged for pixels, and a client for bytes.
const MEDIA_TOKENS: usize = 500;
const MEDIA_BYTES_PER_TOKEN: usize = 512;
/// More than any notice takes.
const NOTICE_BYTES: usize = 160;

/// What has been cut out of some output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Omitted {
    pub text_bytes: usize,
    pub media: usize,
}

/// The two ends of some output: more than its budget can show, and not much more. Showing it again and again therefore
/// costs the same, however much has been printed.
#[derive(Clone, Debug, Default)]
pub struct Excerpt {
    pub output: OutputBuffer,
    pub omitted: Omitted,
    cost: usize,
}

/// For output that is cut at once, with nothing added to it.
impl From<OutputBuffer> for Excerpt {
    fn from(output: OutputBuffer) -> Self {
        Self { output, ..Self::default() }
    }
}

impl Excerpt {
    /// `omitted` has been cut out of `items` already. Without a budget, only `most_bytes` applies.
    pub fn add(&mut self, items: Vec<Content>, omitted: Omitted, budget: Option<TokenBudget>, most_bytes: usize) {
        self.cost += total_cost(&items);
        self.omitted.text_bytes = self.omitted.text_bytes.saturating_add(omitted.text_bytes);
        self.omitted.media = self.omitted.media.saturating_add(omitted.media);
        self.output.extend(items, most_bytes);
        let room = budget.map_or(usize::MAX, |budget| budget.bytes().saturating_add(2 * NOTICE_BYTES));
        if self.cost > room.saturating_mul(2) {
            // A later cut to the budget takes out the place of this one, so this one needs no notice.
            let items =
                cut(std::mem::take(&mut self.output).render(None), room + room / 2, &mut self.omitted, |_, _| None);
            self.cost = total_cost(&items);
            self.output = items.into_iter().collect();
        }
    }
}

/// What the earlier responses of a run have used of its budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub bytes: u64,
    /// Output that was dropped when there was no room even for a notice. The run's last response reports it.
    pub withheld_bytes: u64,
}

impl Spent {
    /// Fits one response of a run. All its pauses together get half the budget, and its end gets the rest.
    pub fn fit(&mut self, excerpt: Excerpt, budget: TokenBudget, is_last: bool) -> OutputBuffer {
        let Excerpt { output, omitted, .. } = excerpt;
        let share = if is_last { budget.bytes() } else { budget.bytes() / 2 };
        let (mut items, room) = (output.render(None), share.saturating_sub(self.bytes as usize));
        if is_last && self.withheld_bytes > 0 {
            let notice = format!("[{} bytes of earlier output were cut to fit the output limit]", self.withheld_bytes);
            items.insert(0, Content::Text(notice));
        }
        if !is_last && room < 2 * NOTICE_BYTES && total_cost(&items) > room {
            let bytes: usize = items.iter().map(Content::bytes).sum();
            self.withheld_bytes = self.withheld_bytes.saturating_add((bytes + omitted.text_bytes) as u64);
            return OutputBuffer::default();
        }
        let items = fit(items, room, omitted, |_| "Print less: filter, count or slice first.".into());
        self.bytes = self.bytes.saturating_add(total_cost(&items) as u64);
        items.into_iter().collect()
    }
}

/// Cuts the items to `room` bytes, and says what is missing. That includes what was `omitted` before.
/// If text is cut, `advice` is given the whole text and says how to get at it.
pub fn fit(
    items: Vec<Content>,
    room: usize,
    mut omitted: Omitted,
    advice: impl FnOnce(String) -> String,
) -> Vec<Content> {
    let mut is_text_cut = false;
    let mut items = cut(items, room, &mut omitted, |whole, bytes| {
        is_text_cut = true;
        Some(format!("[…{bytes} bytes cut here to fit the output limit. {}]", advice(whole)))
    });
    let notes: Vec<_> = items.extract_if(.., |item| matches!(item, Content::Note(_))).collect();
    if omitted.text_bytes > 0 && !is_text_cut {
        items.push(Content::Text(format!("[{} bytes were cut to fit the output limit]", omitted.text_bytes)));
    }
    items.extend(media_notice(omitted.media));
    items.extend(notes);
    items
}

fn media_notice(count: usize) -> Option<Content> {
    (count > 0).then(|| Content::Text(format!("[{count} images or audio clips were left out to fit the output limit]")))
}

/// Cuts the middle out of the text, and leaves out the last media, until the items and their notices fit `room` bytes.
/// `notice` is given the whole text and the number of bytes that are missing from it.
fn cut(
    mut items: Vec<Content>,
    room: usize,
    omitted: &mut Omitted,
    notice: impl FnOnce(String, usize) -> Option<String>,
) -> Vec<Content> {
    if total_cost(&items) <= room {
        return items;
    }
    let text_bytes: usize = items.iter().filter(|item| text_of(item).is_some()).map(cost).sum();
    let (count, mut left) = (items.len(), room - text_bytes.min(room / 2));
    items.retain(|item| text_of(item).is_some() || left.checked_sub(cost(item)).map(|rest| left = rest).is_some());
    omitted.media += count - items.len();
    let media_bytes = total_cost(&items) - text_bytes + media_notice(omitted.media).as_ref().map_or(0, cost);
    let text_room = room.saturating_sub(media_bytes);
    if text_bytes <= text_room {
        return items;
    }
    let whole = items.iter().filter_map(text_of).collect::<Vec<_>>().join("\n");
    let kept = text_room.saturating_sub(NOTICE_BYTES);
    let gap = whole.floor_char_boundary(kept / 2)..whole.ceil_char_boundary(whole.len() - kept / 2);
    let notice = notice(whole, omitted.text_bytes.saturating_add(gap.len()));
    let items = without(items, gap, notice);
    let left_bytes: usize = items.iter().filter(|item| text_of(item).is_some()).map(cost).sum();
    omitted.text_bytes = omitted.text_bytes.saturating_add(text_bytes.saturating_sub(left_bytes));
    items
}

/// `gap` counts bytes in the text of all items, joined by line breaks.
fn without(items: Vec<Content>, gap: std::ops::Range<usize>, notice: Option<String>) -> Vec<Content> {
    let (mut kept, mut start, mut notice) = (Vec::new(), 0, notice.map(Content::Text));
    for item in items {
        let Content::Text(text) = &item else {
            kept.push(item);
            continue;
        };
        let end = start + text.len();
        if end < gap.start || start > gap.end {
            kept.push(item);
        } else {
            let part = |text: &str| (!text.is_empty()).then(|| Content::Text(text.into()));
            let (head, tail) = (&text[..gap.start.saturating_sub(start)], &text[gap.end.min(end) - start..]);
            kept.extend([part(head), notice.take(), part(tail)].into_iter().flatten());
        }
        start = end + 1;
    }
    kept
}

fn cost(item: &Content) -> usize {
    match item {
        Content::Text(text) => text.len() + 1,
        Content::Note(_) => 0,
        Content::Image { .. } | Content::Audio { .. } => {
            (MEDIA_TOKENS + item.bytes() / MEDIA_BYTES_PER_TOKEN) * BYTES_PER_TOKEN
        }
    }
}

fn total_cost(items: &[Content]) -> usize {
    items.iter().map(cost).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn items() -> impl Strategy<Value = Vec<Content>> {
        let clip = Content::Audio { url: "data:,".into() };
        prop::collection::vec(prop_oneof![9 => "[aé😀]{0,300}".prop_map(Content::Text), 1 => Just(clip)], 0..12)
    }

    fn excerpt_of(steps: impl IntoIterator<Item = Vec<Content>>, tokens: u64) -> Excerpt {
        let mut excerpt = Excerpt::default();
        for step in steps {
            excerpt.add(step, Omitted::default(), Some(tokens.into()), usize::MAX);
        }
        excerpt
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn an_excerpt_shows_the_ends_that_the_whole_text_would(
            texts in prop::collection::vec("[a-c]{1,300}", 0..200),
            tokens in 100..1000_u64,
        ) {
            let shown = |excerpt| {
                let items = Spent::default().fit(excerpt, tokens.into(), true).render(None);
                items.iter().filter_map(text_of).collect::<Vec<_>>().join("\n")
            };
            let items: Vec<_> = texts.into_iter().map(Content::Text).collect();
            let excerpt = excerpt_of(items.iter().map(|item| vec![item.clone()]), tokens);
            prop_assert!(excerpt.cost <= 8 * tokens as usize + 4 * NOTICE_BYTES);
            prop_assert_eq!(shown(excerpt), shown(excerpt_of([items], u64::MAX)));
        }

        #[test]
        fn a_whole_run_stays_within_its_budget_and_shows_its_end(steps in prop::collection::vec(items(), 0..9), tokens in 300..3000_u64) {
            let (mut spent, mut shown) = (Spent::default(), Vec::new());
            let end = vec![Content::Text("the end".into())];
            let is_cut = steps.iter().map(|step| total_cost(step)).sum::<usize>() > 2 * tokens as usize;
            for (step, is_last) in steps.into_iter().map(|step| (step, false)).chain([(end.clone(), true)]) {
                shown.extend(spent.fit(excerpt_of([step], tokens), tokens.into(), is_last).render(None));
            }
            prop_assert!(total_cost(&shown) <= 4 * tokens as usize && shown.ends_with(&end));
            prop_assert_eq!(shown.iter().filter_map(text_of).any(|text| text.contains("output limit")), is_cut);
        }
    }
}
