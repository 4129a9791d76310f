//! One call of `exec` or `wait`: passes progress and questions to the client until the script has an outcome.

use rmcp::{
    RoleServer,
    model::{
        CallToolResponse, ClientResult, ElicitRequest, ElicitRequestParams, InputRequiredResult,
        ProgressNotificationParam, ProtocolVersion, ServerRequest,
    },
    service::{PeerRequestOptions, RequestContext},
};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::{
    command::WaitOptions,
    results,
    session::{Command, Handle, Message, NamedCell, Observer, Stop},
};
use crate::{calls::CellId, plumbing::heavy};

const ENDED: &str = "the session has ended";
pub const NOT_ASKED: &str = "the MCP client did not ask its user";
const QUEUED_PROGRESS: usize = 64;
/// The official clients give a call up after ten rounds of questions.
const MOST_ROUNDS: usize = 8;
pub const QUESTION_KEY: &str = "question";

pub struct Call<'a> {
    pub session: &'a Handle,
    pub context: &'a RequestContext<RoleServer>,
    pub wait_options: WaitOptions,
    /// Cancelling the call ends the script, because the model does not know of it yet.
    pub ends_cell: bool,
    pub progress_sent: u32,
}

pub fn has_no_handshake(context: &RequestContext<RoleServer>) -> bool {
    context.protocol_version().is_some_and(|version| version.as_str() >= ProtocolVersion::V_2026_07_28.as_str())
}

pub fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    let elicitation = context.client_capabilities().and_then(|capabilities| capabilities.elicitation);
    elicitation.is_some_and(|modes| modes.form.is_some() || modes.url.is_none())
}

impl Call<'_> {
    pub async fn carry_out(mut self, mut command: Command) -> Result<CallToolResponse, String> {
        loop {
            let (named, token, request, round) = match self.observe(command).await? {
                (named, Stop::Outcome(outcome)) => {
                    return Ok(heavy::run(outcome.bytes(), || results::of_outcome(*outcome, &named.name)).into());
                }
                (named, Stop::Question { token, request, round }) => (named, token, request, round),
            };
            let answer = match serde_json::from_value::<ElicitRequestParams>(request) {
                _ if !can_ask(self.context) => {
                    Err("this MCP client cannot ask its user, because it does not support elicitation")
                }
                Err(_) => {
                    tracing::warn!("a server's question was not passed on, because MCP does not allow its form");
                    Err("the question is not one that MCP allows")
                }
                Ok(_) if has_no_handshake(self.context) && round > MOST_ROUNDS => {
                    return Ok(results::still_running(&named.name).into());
                }
                Ok(request) if has_no_handshake(self.context) => {
                    let questions = serde_json::from_value(
                        json!({ QUESTION_KEY: { "method": "elicitation/create", "params": request } }),
                    );
                    return Ok(InputRequiredResult::new(questions.ok(), Some(token)).into());
                }
                Ok(request) => self.elicit(named.cell, request).await?.ok_or(NOT_ASKED),
            };
            command = Command::Answer(token, answer);
        }
    }

    /// Asks the user of a client that has a handshake. If the call is cancelled meanwhile, the question is withdrawn.
    async fn elicit(&self, cell: CellId, question: ElicitRequestParams) -> Result<Option<Value>, String> {
        let request = ServerRequest::ElicitRequest(ElicitRequest::new(question));
        let sent = self.context.peer.send_cancellable_request(request, PeerRequestOptions::no_options());
        let Ok(mut asked) = self.unless_cancelled(cell, sent).await? else { return Ok(None) };
        match self.unless_cancelled(cell, &mut asked.rx).await {
            Ok(Ok(Ok(ClientResult::ElicitResult(answer)))) => Ok(serde_json::to_value(answer).ok()),
            Ok(_) => Ok(None),
            Err(cancelled) => {
                // A client that has gone has no question left to withdraw.
                _ = asked.cancel(None).await;
                Err(cancelled)
            }
        }
    }

    async fn observe(&mut self, command: Command) -> Result<(NamedCell, Stop), String> {
        let ((stop, stopped), (progress, mut texts), (reply, accepted)) =
            (oneshot::channel(), mpsc::channel(QUEUED_PROGRESS), oneshot::channel());
        self.session
            .messages
            .send(Message::Command(command, self.wait_options, Observer { stop, progress }, reply))
            .await
            .map_err(|_| ENDED)?;
        let named = accepted.await.map_err(|_| ENDED)?.map_err(|refusal| refusal.to_string())?;
        let (context, mut sent) = (self.context, self.progress_sent);
        let relay = async move {
            // The channel closes when the observation stops, so no progress is overtaken by the stop.
            while let Some(text) = texts.recv().await {
                if let Some(token) = context.meta.get_progress_token() {
                    sent += 1;
                    _ = context
                        .peer
                        .notify_progress(ProgressNotificationParam::new(token, sent.into()).with_message(text))
                        .await;
                }
            }
            (stopped.await, sent)
        };
        let stop;
        (stop, self.progress_sent) = self.unless_cancelled(named.cell, relay).await?;
        Ok((named, stop.map_err(|_| ENDED)?))
    }

    async fn unless_cancelled<T>(&self, cell: CellId, work: impl Future<Output = T>) -> Result<T, String> {
        if let Some(done) = self.context.ct.run_until_cancelled(work).await {
            return Ok(done);
        }
        self.session.messages.send(Message::Cancelled { cell, ends_cell: self.ends_cell }).await.map_err(|_| ENDED)?;
        Err("cancelled".into())
    }
}
