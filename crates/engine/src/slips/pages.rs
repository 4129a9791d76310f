//! The note for an API's next page that a script has left unread.

use cellhost_frames::HttpHead;

use super::add_remark;
use crate::cell;

/// A script that makes more calls than this allows gets no note.
const MOST_MARKS: usize = 16_384;
const MOST_UNREAD: usize = 64;

/// A script that has asked for the whole response has seen its `next`.
pub fn see_answer(tool: usize, head: &HttpHead, is_seen_whole: bool) {
    if let Some(remark) = &head.remark {
        add_remark(tool, remark);
    }
    cell::with(|cell| {
        let pages = &mut cell.slips.pages;
        if pages.asked.len() >= MOST_MARKS {
            return pages.unread.clear();
        }
        pages.asked.extend(&head.page);
        if !is_seen_whole && !head.next_page.is_empty() && pages.unread.len() < MOST_UNREAD {
            pages.unread.push((tool, head.next_page.clone()));
        }
        // Pages that are fetched at once arrive in any order.
        pages.unread.retain(|(_, next)| !next.iter().any(|mark| pages.asked.contains(mark)));
    });
}

pub fn add_notes() {
    for (tool, _) in cell::with(|cell| std::mem::take(&mut cell.slips.pages.unread)) {
        add_remark(
            tool,
            "has a next page, which the script did not fetch, so it has seen only a part of the items. Pass \
             `{ response: true }` after the input to get `{ body, next }`, and call it with `next` until there is none.",
        );
    }
}
