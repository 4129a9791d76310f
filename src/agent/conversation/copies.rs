//! Changes and forks a conversation. Both copy its history to a new thread.
//!
//! A conversation is whichever thread has its key, and a copy gets a key only when it is complete. Before a copy is
//! written, the original notes it as a leftover. Whoever finds the original later deletes the leftovers that have not
//! become conversations of their own. So a crash at any step loses nothing, and leaves nothing behind for long.

use std::{collections::HashSet, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tracing::warn;
use uuid::Uuid;

use super::{history, kit::Kit, task::ConversationTask, thread::Thread};
use crate::{
    admission::Refusal,
    agent::{
        codex::TurnInfo,
        error::AgentError,
        policy::{ConversationSettings, Wishes},
        request::TurnRequest,
        rollout::{Copy, Edits},
        thread_config::load_params,
        tools::Tools,
        workspace,
    },
    app_server::Connection,
};

/// The threads that are being made. They are leftovers, but must not be deleted yet.
#[derive(Clone, Default)]
pub struct Drafts(Arc<Mutex<HashSet<String>>>);

pub struct Draft {
    copy: Copy,
    thread: Thread,
    drafts: Drafts,
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.drafts.0.lock().remove(&self.copy.thread);
    }
}

impl ConversationTask {
    /// Replaces the thread with one that has these settings and tools.
    pub(super) async fn change(
        &mut self,
        settings: &ConversationSettings,
        request: &TurnRequest,
        kit: &Kit,
    ) -> Result<(), AgentError> {
        self.unload().await?;
        self.claim_folder(settings)?;
        let changed = self.replace_thread(settings, request, kit).await;
        // Whether or not that worked, the attachments say which thread is the conversation now.
        self.state.forget_thread(Instant::now());
        let found = self.look_up().await;
        changed.and(found)
    }

    async fn replace_thread(
        &mut self,
        settings: &ConversationSettings,
        request: &TurnRequest,
        kit: &Kit,
    ) -> Result<(), AgentError> {
        let (agent, caller, codex) = (self.agent.clone(), self.caller.clone(), self.connection()?);
        let old = self.thread()?;
        let newest = history::newest(&codex, &old.id).await?;
        let rollout = agent.disk(&codex, &caller).read(&old.id).await?;
        let fingerprint = request.tools.as_ref().map_or_else(|| old.tools_fingerprint.clone(), Tools::fingerprint);
        let kept =
            if request.tools.is_none() { rollout.tools()?.without(&old.hosted.namespaces) } else { Tools::default() };
        let (tools, _charge) = self.declare(request.tools.as_ref().unwrap_or(&kept), kit)?;
        let copy = rollout.copy(&Edits::Change { tools: &tools, folder: workspace::loading_folder(settings) })?;
        check_complete(&copy, newest.as_ref(), true)?;
        Thread::try_tools(&codex, load_params(&codex, &agent.config, &caller, settings).await?, tools).await?;

        let thread = self.thread()?.successor(&copy.thread, settings.clone(), fingerprint, kit.hosted.mark.clone());
        let mut draft = self.draft(&codex, copy, thread).await?;
        self.plant(&codex, &mut draft).await?;
        // Of two threads with one key the older counts, so this one step makes the change.
        let key = self.key.clone();
        Ok(self.thread()?.give_up_key(&codex, &key).await?)
    }

    /// The source's half of a fork.
    pub(super) async fn draft_fork(&mut self, last_turn: Option<Uuid>) -> Result<Box<Draft>, AgentError> {
        let running = self.state.parts().active.map(|active| active.waiters.log.id);
        if running.is_some() && (last_turn.is_none() || last_turn == running) {
            return Err(AgentError::Busy);
        }
        let (agent, caller, codex) = (self.agent.clone(), self.caller.clone(), self.connection()?);
        let source = self.existing().await?;
        let newest = history::newest(&codex, &source.id).await?;
        let copy = agent.disk(&codex, &caller).read(&source.id).await?.copy(&Edits::Fork { last_turn })?;
        check_complete(&copy, newest.as_ref(), last_turn.is_none())?;
        let thread = source.fork(&copy.thread);
        self.draft(&codex, copy, thread).await.map(Box::new)
    }

    /// The new conversation's half of a fork.
    pub(super) async fn become_fork(&mut self, mut draft: Box<Draft>) -> Result<(), AgentError> {
        self.look_up().await?;
        if self.state.parts().thread.is_some() {
            return Err(Refusal::IdReused("new_conversation").into());
        }
        self.agent.config.policies.of(&self.caller).settle(Some(&draft.thread.settings), &Wishes::default())?;
        self.plant(&*self.connection()?, &mut draft).await
    }

    async fn draft(&mut self, codex: &Connection, copy: Copy, thread: Thread) -> Result<Draft, AgentError> {
        let drafts = self.agent.drafts.clone();
        drafts.0.lock().insert(copy.thread.clone());
        let draft = Draft { copy, thread, drafts };
        self.thread()?.note_leftover(codex, &draft.thread.id).await?;
        Ok(draft)
    }

    /// Makes the copy a thread with this conversation's key.
    async fn plant(&mut self, codex: &Connection, Draft { copy, thread, .. }: &mut Draft) -> Result<(), AgentError> {
        let (agent, caller) = (self.agent.clone(), self.caller.clone());
        copy.write(&agent.disk(codex, &caller)).await?;
        // Codex indexes a thread's turns when it first loads the thread.
        thread.resume(codex, load_params(codex, &agent.config, &caller, &thread.settings).await?).await?;
        let newest = history::newest(codex, &thread.id).await;
        thread.unload(codex).await?;
        if newest?.as_ref().map(TurnInfo::id) != copy.last_turn.as_deref() {
            return Err(AgentError::History("was copied, and Codex did not find the same turns in the copy"));
        }
        Ok(thread.store(codex, &self.key, self.name.as_deref().map(|name| (&caller, name))).await?)
    }

    /// Deletes the thread's leftovers. One that cannot be deleted stays on record, and is tried again later.
    pub(super) async fn tidy(&mut self) -> Result<(), AgentError> {
        let (key, drafts) = (self.key.clone(), self.agent.drafts.clone());
        let Some(leftovers) = self.state.parts().thread.map(|thread| thread.leftovers.clone()) else { return Ok(()) };
        let mut tidied = Ok(());
        for leftover in leftovers.into_iter().filter(|leftover| !drafts.0.lock().contains(leftover)) {
            let codex = self.connection()?;
            if let Err(error) = self.thread()?.clear_leftover(&codex, &key, &leftover).await {
                warn!(thread = leftover, "cannot delete a spare copy of a conversation: {error}");
                tidied = Err(error.into());
            }
        }
        tidied
    }
}

/// Holds the copy against what Codex says is the original's newest turn.
fn check_complete(copy: &Copy, newest: Option<&TurnInfo>, is_whole: bool) -> Result<(), AgentError> {
    let has_newest = newest.map(TurnInfo::id) == copy.last_turn.as_deref();
    match newest {
        Some(newest) if has_newest && newest.is_running() => Err(AgentError::Busy),
        _ if is_whole && !has_newest => Err(AgentError::History("does not end with the newest turn; try again")),
        _ => Ok(()),
    }
}
