//! The output that a cell has produced and nobody has read yet.

use std::collections::VecDeque;

use cellhost_frames::{Content, text::abridge};

/// What an item costs besides its payload: more than it takes in memory or in a message.
const ITEM_BYTES: usize = 40;
/// Bounds on the notes of a process that lies. An honest one stays within them.
const MOST_NOTES: usize = 16;
const NOTE_BYTES: usize = 4 << 10;

/// What becomes of a cell whose unread output passes its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    DropMiddle,
    EndCell,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Overflowed;

#[derive(Clone, Debug, Default)]
pub struct OutputBuffer {
    /// The items before the gap. Empty until there is a gap.
    head: Vec<Content>,
    gap: Option<Gap>,
    tail: VecDeque<Content>,
    /// They come last, and no limit or budget cuts them.
    notes: Vec<Content>,
    bytes: usize,
}

/// What was dropped from the middle.
#[derive(Clone, Copy, Debug, Default)]
struct Gap {
    text_bytes: usize,
    texts: usize,
    images: usize,
    audio: usize,
}

impl OutputBuffer {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0 && self.gap.is_none()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds an item of the host's own, whatever the limit.
    pub fn append(&mut self, item: Content) {
        if let Content::Note(text) = item {
            if self.notes.len() < MOST_NOTES {
                self.notes.push(Content::Note(abridge(text, NOTE_BYTES, "…")));
            }
            return;
        }
        self.bytes += cost(&item);
        self.tail.push_back(item);
    }

    pub(super) fn push(&mut self, item: Content, limit: usize, overflow: Overflow) -> Result<(), Overflowed> {
        let fits = matches!(item, Content::Note(_)) || self.bytes + cost(&item) <= limit;
        if !fits && overflow == Overflow::EndCell {
            return Err(Overflowed);
        }
        self.append(item);
        if !fits {
            // Free more room than is needed, so that a flood of output does not trim one large text over and over.
            self.drop_middle(limit / 2, limit - limit / 8);
        }
        Ok(())
    }

    /// Adds later output, and drops the middle if all of it passes `limit`.
    pub fn extend(&mut self, items: Vec<Content>, limit: usize) {
        items.into_iter().for_each(|item| _ = self.push(item, limit, Overflow::DropMiddle));
    }

    /// Notes text that the cell's process left out at this point.
    pub(super) fn omit(&mut self, bytes: usize, limit: usize, overflow: Overflow) -> Result<(), Overflowed> {
        if overflow == Overflow::EndCell {
            return Err(Overflowed);
        }
        let gap = self.open_gap(limit / 2);
        gap.text_bytes = gap.text_bytes.saturating_add(bytes);
        Ok(())
    }

    pub(super) fn take_notes(&mut self) -> Vec<Content> {
        std::mem::take(&mut self.notes)
    }

    /// The items that were kept and, if there is a gap, its position among them and its notice.
    pub(super) fn into_parts(self) -> (Vec<Content>, Option<(usize, Content)>) {
        let notice = self.gap.map(|Gap { text_bytes, texts, images, audio }| {
            let notice = format!(
                "[Code Mode session output limit reached: omitted {text_bytes} text bytes; \
                 discarded {texts} text segments, {images} images, {audio} audio items]"
            );
            (self.head.len(), Content::Text(notice))
        });
        let mut items = self.head;
        items.extend(self.tail);
        (items, notice)
    }

    /// Returns the gap. When it first creates the gap, it sets aside up to `head_bytes` of output that is never
    /// dropped.
    fn open_gap(&mut self, head_bytes: usize) -> &mut Gap {
        let mut room = if self.gap.is_none() { head_bytes } else { 0 };
        while let Some(item) = self.tail.pop_front_if(|item| cost(item) <= room) {
            room -= cost(&item);
            self.head.push(item);
        }
        if let Some(Content::Text(text)) = self.tail.front_mut()
            && let split @ 1.. = text.floor_char_boundary(room.saturating_sub(ITEM_BYTES))
        {
            self.head.push(Content::Text(text.drain(..split).collect()));
            self.bytes += ITEM_BYTES;
        }
        self.gap.get_or_insert_default()
    }

    fn drop_middle(&mut self, head_bytes: usize, target: usize) {
        let mut gap = *self.open_gap(head_bytes);
        while self.bytes > target
            && let Some(item) = self.tail.pop_front()
        {
            let excess = self.bytes - target;
            self.bytes -= cost(&item);
            match item {
                Content::Text(text) if text.len() > excess => {
                    let rest = Content::Text(text[text.ceil_char_boundary(excess)..].to_owned());
                    gap.text_bytes = gap.text_bytes.saturating_add(text.len() - rest.bytes());
                    self.bytes += cost(&rest);
                    self.tail.push_front(rest);
                }
                Content::Text(text) | Content::Note(text) => {
                    gap.text_bytes = gap.text_bytes.saturating_add(text.len());
                    gap.texts += 1;
                }
                Content::Image { .. } => gap.images += 1,
                Content::Audio { .. } => gap.audio += 1,
            }
        }
        self.gap = Some(gap);
    }
}

impl FromIterator<Content> for OutputBuffer {
    fn from_iter<I: IntoIterator<Item = Content>>(items: I) -> Self {
        let mut unread = Self::default();
        items.into_iter().for_each(|item| unread.append(item));
        unread
    }
}

fn cost(item: &Content) -> usize {
    item.bytes() + ITEM_BYTES
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn joined(items: &[Content]) -> String {
        items.iter().map(|item| if let Content::Text(text) = item { text.as_str() } else { "" }).collect()
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn both_ends_are_kept_and_the_rest_is_counted(
            texts in prop::collection::vec("[aé😀]{0,400}", 0..30),
            limit in 400..3000_usize,
        ) {
            let mut unread = OutputBuffer::default();
            for text in &texts {
                unread.push(Content::Text(text.clone()), limit, Overflow::DropMiddle).unwrap();
                prop_assert!(unread.bytes <= limit);
            }
            let whole = texts.concat();
            let (head, tail) = (joined(&unread.head), joined(unread.tail.make_contiguous()));
            prop_assert!(whole.starts_with(&head) && whole.ends_with(&tail));
            prop_assert_eq!(head.len() + unread.gap.unwrap_or_default().text_bytes + tail.len(), whole.len());
            prop_assert_eq!(unread.gap.is_some(), whole.len() + texts.len() * ITEM_BYTES > limit);
        }
    }
}
