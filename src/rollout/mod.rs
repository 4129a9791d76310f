//! A rollout: the file of JSON lines in which Codex keeps a thread's history.
//!
//! Codex's API cannot replace a thread's tools, cannot make a fork that outlives its source, and leaves scripts and
//! token counts out of history. For those, and to move a thread to another host, cellhost reads the file, and writes
//! copies of it that Codex then loads. This module knows nothing of turns.

mod copy;
mod disk;
mod error;
mod lines;
mod transcript;

pub use self::{
    copy::Edits,
    disk::{Disk, HistoryFile, path_in_home, places_of, unpack},
    error::HistoryError,
    lines::{COPIES_IN_MEMORY, Rollout, texts},
    transcript::{ItemKind, Transcript, TranscriptItem, tool_name},
};
