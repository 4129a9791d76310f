//! A rollout: the file of JSON lines in which Codex keeps a thread's history.
//!
//! Codex's API cannot replace a thread's tools, cannot make a fork that outlives its source, and leaves scripts and
//! token counts out of history. For those, cellhost reads the file, and writes copies of it that Codex then loads.

mod copy;
mod disk;
mod lines;
mod past_turns;
mod transcript;

pub use self::{
    copy::Edits,
    disk::{Disk, HistoryFile, path_in_home, places_of, unpack},
    lines::{COPIES_IN_MEMORY, Rollout},
    past_turns::RecordedTurn,
    transcript::{ItemKind, Transcript, TranscriptItem},
};
