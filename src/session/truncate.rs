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

/// What the earlier responses of a run have used of its budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub bytes: u64,
    /// Output that was dropped when there was no room even for a notice. The run's last response reports it.
    pub withheld_bytes: u64,
}

impl Spent {
    /// Fits one response of a run. All its pauses together get half the budget, and its end gets the rest.
    pub fn fit(&mut self, output: OutputBuffer, budget: TokenBudget, is_last: bool) -> OutputBuffer {
        let share = if is_last { budget.bytes() } else { budget.bytes() / 2 };
        let (mut items, room) = (output.render(None), share.saturating_sub(self.bytes as usize));
        if is_last && self.withheld_bytes > 0 {
            let notice = format!("[{} bytes of earlier output were cut to fit the output limit]", self.withheld_bytes);
            items.insert(0, Content::Text(notice));
        }
        if !is_last && room < 2 * NOTICE_BYTES && total_cost(&items) > room {
            let bytes: usize = items.iter().map(Content::bytes).sum();
            self.withheld_bytes = self.withheld_bytes.saturating_add(bytes as u64);
            return OutputBuffer::default();
        }
        let items = fit(items, room, |_| "Print less: filter, count or slice first.".into());
        self.bytes = self.bytes.saturating_add(total_cost(&items) as u64);
        items.into_iter().collect()
    }
}

/// Cuts the middle out of the text, and leaves out the last media, until the items fit `room` bytes.
/// If text is cut, `advice` is given the whole text and says how to get at it.
pub fn fit(mut items: Vec<Content>, room: usize, advice: impl FnOnce(String) -> String) -> Vec<Content> {
    if total_cost(&items) <= room {
        return items;
    }
    let notes: Vec<_> = items.extract_if(.., |item| matches!(item, Content::Note(_))).collect();
    let text_bytes: usize = items.iter().filter(|item| text_of(item).is_some()).map(cost).sum();
    let (count, mut left) = (items.len(), room - text_bytes.min(room / 2));
    items.retain(|item| text_of(item).is_some() || left.checked_sub(cost(item)).map(|rest| left = rest).is_some());
    let omitted = (items.len() < count).then(|| {
        Content::Text(format!("[{} images or audio clips were left out to fit the output limit]", count - items.len()))
    });
    let text_room = room.saturating_sub(total_cost(&items) - text_bytes + omitted.as_ref().map_or(0, cost));
    if text_bytes > text_room {
        let whole = items.iter().filter_map(text_of).collect::<Vec<_>>().join("\n");
        let kept = text_room.saturating_sub(NOTICE_BYTES);
        let gap = whole.floor_char_boundary(kept / 2)..whole.ceil_char_boundary(whole.len() - kept / 2);
        let notice = format!("[…{} bytes cut here to fit the output limit. {}]", gap.len(), advice(whole));
        items = without(items, gap, notice);
    }
    items.extend(omitted);
    items.extend(notes);
    items
}

/// `gap` counts bytes in the text of all items, joined by line breaks.
fn without(items: Vec<Content>, gap: std::ops::Range<usize>, notice: String) -> Vec<Content> {
    let (mut kept, mut start, mut notice) = (Vec::new(), 0, Some(Content::Text(notice)));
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

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn a_whole_run_stays_within_its_budget_and_shows_its_end(steps in prop::collection::vec(items(), 0..9), tokens in 300..3000_u64) {
            let (mut spent, mut shown) = (Spent::default(), Vec::new());
            let end = vec![Content::Text("the end".into())];
            let is_cut = steps.iter().map(|step| total_cost(step)).sum::<usize>() > 2 * tokens as usize;
            for (step, is_last) in steps.into_iter().map(|step| (step, false)).chain([(end.clone(), true)]) {
                shown.extend(spent.fit(step.into_iter().collect(), tokens.into(), is_last).render(None));
            }
            prop_assert!(total_cost(&shown) <= 4 * tokens as usize && shown.ends_with(&end));
            prop_assert_eq!(shown.iter().filter_map(text_of).any(|text| text.contains("output limit")), is_cut);
        }
    }
}
