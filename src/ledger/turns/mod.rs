//! Conversations and their turns. What a record, an event or a message says is the agent's business.

mod admission;
mod conversations;
mod events;
mod history;
mod host_lease;
mod imports;
mod key;
mod lease;
mod messages;
mod notices;
mod rows;
mod store;
mod tokens;

pub use self::{
    admission::{Admission, NewTurn, Place},
    conversations::{Fork, ListedConversation},
    events::Events,
    imports::{Imported, ImportedConversation, ImportedTurn},
    key::{ConversationKey, without_suffix},
    lease::{End, Progress, TurnLease},
    messages::Letter,
    notices::Notice,
    rows::{Standing, StoredTurn, Thread, TurnTexts},
    store::TurnStore,
    tokens::Tally,
};
