//! Moves into the ledger what earlier releases kept as attachments of Codex's threads. `docs/ledger.md` has the format.

mod past_turns;
mod source;

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use cellhost_frames::text::visible;
use serde::{Deserialize, de::DeserializeOwned};
use tracing::{info, warn};
use uuid::Uuid;

use self::{
    past_turns::RecordedTurn,
    source::{Attachment, OldThread, Source},
};
use crate::{
    agent::{
        AgentConfig, BUDGET_CODE, ConversationSettings, Ending, ErrorKind, HostedMark, Input, Status, TurnError,
        TurnResult,
        record::{self, Record},
    },
    ledger::turns::{Imported, ImportedConversation, ImportedTurn, Tally, Thread, TurnStore},
    plumbing::{digest::digest, heavy},
    rollout::{Disk, Rollout},
};

const CONVERSATION: &str = "cellhost.conversation";
const ACCOUNT: &str = "cellhost.account";
const LISTING: &str = "cellhost.listing";

#[derive(Deserialize)]
struct Stored {
    v: u32,
    settings: ConversationSettings,
    tools: String,
    #[serde(default)]
    hosted: HostedMark,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Notes {
    /// The turns whose final text failed their output schema. Codex has them as completed.
    invalid_outputs: Vec<Uuid>,
    /// The turns that a budget stopped. Codex has them as interrupted.
    over_budget: Vec<Uuid>,
    approved: Vec<String>,
}

struct Import<'a> {
    store: &'a TurnStore,
    source: Source,
    shows_upstream_text: bool,
    /// The digests of the callers that may have a count of tokens.
    callers: BTreeSet<String>,
}

/// Imports the home of this host's Codex.
pub async fn from_codex(store: Arc<TurnStore>, disk: Disk, config: AgentConfig) -> anyhow::Result<()> {
    let Some(source) = Source::of_codex(disk).await? else { return Ok(()) };
    let names = config.policies.by_caller.keys().map(String::as_str).chain([""]);
    let callers = names.map(|name| hex::encode(digest(&[name]))).collect();
    let count =
        Import { store: &store, source, shows_upstream_text: config.shows_upstream_text, callers }.run().await?;
    if count > 0 {
        info!(count, "imported the conversations of an earlier release into the ledger");
    }
    Ok(())
}

/// Imports a home that no host uses any more, and returns the number of new conversations.
pub async fn from_folder(store: &TurnStore, home: &Path) -> anyhow::Result<usize> {
    let source = Source::of_folder(home, home).await?;
    let source = source.with_context(|| format!("{} is not a CODEX_HOME: it has no state_*.sqlite", home.display()))?;
    Import { store, source, shows_upstream_text: false, callers: BTreeSet::new() }.run().await
}

impl Import<'_> {
    async fn run(mut self) -> anyhow::Result<usize> {
        let (threads, mut count) = (self.source.threads(CONVERSATION).await?, 0);
        let imported = self.store.imported_among(&Vec::from_iter(threads.iter().map(|old| &*old.thread.id))).await?;
        for old in threads.iter().filter(|old| !imported.contains(&old.thread.id)) {
            let is_new = self.import(old).await.with_context(|| format!("importing the thread {}", old.thread.id))?;
            count += usize::from(is_new);
        }
        for (thread, owner) in self.source.accounts(ACCOUNT, &self.callers).await? {
            if let Some(tally) = latest::<Tally>(&self.source.attachments(&thread).await?, "cellhost.tokens") {
                self.store.import_tokens(&thread, &owner, tally).await?;
            }
        }
        Ok(count)
    }

    async fn import(&mut self, old: &OldThread) -> anyhow::Result<bool> {
        let attachments = self.source.attachments(&old.thread.id).await?;
        let Some(key) = of_type(&attachments, CONVERSATION).next() else { return Ok(false) };
        // A copy of a thread may have its key too. Thread ids increase with time, and the oldest is the conversation.
        if self.source.owners(CONVERSATION, &key.identity_key).await?.iter().min() != Some(&old.thread.id) {
            return Ok(false);
        }
        let notes: Notes = latest(&attachments, "cellhost.notes").unwrap_or_default();
        let history = self.source.history(&old.thread).await?;
        let rollout = Rollout::new(old.thread.clone(), history.clone(), Default::default());
        let (goal, provider) = (self.source.goal(&old.thread.id).await?, rollout.provider());
        let record = match record_of(old, key, &attachments, &notes) {
            Ok(record) => record::encode(&Record { goal, provider, ..record }),
            // As before the import, it can only be deleted. It must not hold the other conversations up.
            Err(error) => {
                warn!(thread = old.thread.id, "importing a conversation whose record cannot be read: {error}");
                key.payload.to_string().into_bytes()
            }
        };
        let turns = heavy::run(history.len(), || past_turns::read(&rollout, self.shows_upstream_text));
        let mut turns = Vec::from_iter(turns.into_iter().map(|turn| imported_turn(turn, old, &notes)));
        // A request was recorded before its turn started, so it may have run though the history lacks it.
        let known = BTreeSet::from_iter(turns.iter().flat_map(|turn| &turn.requests).map(|(id, _)| *id));
        let recorded = BTreeSet::from_iter(
            of_type(&attachments, "cellhost.request").filter_map(|found| found.identity_key.parse().ok()),
        );
        turns.extend(recorded.difference(&known).map(|&id| missing_turn(id, old)));

        let listing = of_type(&attachments, LISTING)
            .find_map(|found| Some((found.identity_key.clone(), found.payload["conversation"].as_str()?.to_owned())));
        self.callers.extend(listing.iter().map(|(caller, _)| caller.clone()));
        let new = ImportedConversation {
            digest: key.identity_key.clone(),
            listing,
            thread: old.thread.clone(),
            leftovers: self.leftovers(old, key, &attachments).await?,
            record,
            history: if self.source.keeps_histories() { Vec::new() } else { history },
            turns,
            created: old.created,
            updated: old.updated,
        };
        let imported = self.store.import(&new).await?;
        if let Imported::WithSuffix(suffix) = &imported {
            let key = visible(new.listing.as_ref().map_or(&new.digest, |(_, name)| name));
            warn!(
                conversation_sha256 = new.digest,
                "the ledger had the key \"{key}\" already; the conversation that was used longer ago is now \"{key}{suffix}\""
            );
        }
        Ok(!matches!(imported, Imported::Before))
    }

    /// The copies of a thread that were still to be deleted. One with another key has become a conversation.
    async fn leftovers(
        &self,
        old: &OldThread,
        key: &Attachment,
        attachments: &[Attachment],
    ) -> anyhow::Result<Vec<Thread>> {
        let mut leftovers = Vec::new();
        for Attachment { identity_key: id, .. } in of_type(attachments, "cellhost.leftover") {
            if of_type(&self.source.attachments(id).await?, CONVERSATION)
                .all(|found| found.identity_key == key.identity_key)
            {
                leftovers.push(Thread { id: id.clone(), path: old.thread.path.replace(&old.thread.id, id) });
            }
        }
        Ok(leftovers)
    }
}

fn of_type<'a>(attachments: &'a [Attachment], kind: &'a str) -> impl Iterator<Item = &'a Attachment> {
    attachments.iter().filter(move |attachment| attachment.attachment_type == kind)
}

/// A record that changed was added again under a higher number.
fn latest<T: DeserializeOwned>(attachments: &[Attachment], kind: &str) -> Option<T> {
    T::deserialize(&of_type(attachments, kind).max_by_key(|found| found.identity_key.parse::<u64>().ok())?.payload).ok()
}

fn record_of(old: &OldThread, key: &Attachment, attachments: &[Attachment], notes: &Notes) -> anyhow::Result<Record> {
    let Stored { v: version, mut settings, tools, hosted } = Stored::deserialize(&key.payload)?;
    ensure!(version == 1, "its record has the unknown version {version}");
    let text = |found: &Attachment, field: &str| found.payload[field].as_str().map(String::from);
    if let Some(found) = of_type(attachments, "cellhost.model").next() {
        (settings.model, settings.effort) = (text(found, "model"), text(found, "effort"));
    }
    settings.base_instructions =
        of_type(attachments, "cellhost.base_instructions").find_map(|found| text(found, "text"));
    Ok(Record {
        thread: old.thread.clone(),
        settings,
        tools,
        hosted,
        approved: notes.approved.clone().into(),
        ..Record::default()
    })
}

fn imported_turn(
    RecordedTurn { messages, mut result, began, ended }: RecordedTurn,
    old: &OldThread,
    notes: &Notes,
) -> ImportedTurn {
    let id = messages.first().and_then(|prompt| prompt.request);
    if id.is_some_and(|id| notes.over_budget.contains(&id)) {
        let error = TurnError::new(ErrorKind::UsageLimit, "the caller's budget of tokens was used up");
        result.status = Status::Failed(TurnError { code: BUDGET_CODE.into(), ..error });
    } else if id.is_some_and(|id| notes.invalid_outputs.contains(&id)) {
        let error = TurnError::new(ErrorKind::InvalidOutput, "the final text did not pass the output schema");
        result.status = Status::Failed(TurnError { retryable: true, ..error });
    }
    // Codex may have changed an image, so the digest of input that has one is not known.
    let digests = messages
        .iter()
        .map(|message| if message.has_images { String::new() } else { Input::digest_of(&[&message.text]) });
    ImportedTurn {
        id,
        requests: messages
            .iter()
            .zip(digests)
            .filter_map(|(message, digest)| Some((message.request?, digest)))
            .collect(),
        prompt: messages.first().map(|prompt| prompt.text.clone()).unwrap_or_default(),
        ending: record::encode(&Ending::new(result, [])),
        began: began.or(Some(old.created)),
        ended: ended.or(began).unwrap_or(old.updated),
    }
}

fn missing_turn(id: Uuid, old: &OldThread) -> ImportedTurn {
    let error = TurnError::unknown(
        ErrorKind::LinkLost,
        "this request was recorded, but its turn is missing from Codex's history",
    );
    let ending = record::encode(&Ending::new(TurnResult::bare(Status::Failed(error)), []));
    ImportedTurn {
        id: Some(id),
        requests: vec![(id, String::new())],
        prompt: String::new(),
        ending,
        began: None,
        ended: old.updated,
    }
}
