//! What the host needs from anything whose tools it calls.

use std::sync::{Arc, Weak};

use cellhost_catalog::Definition;
use cellhost_frames::{CallResult, Limit, Marks};
use cellhost_sandbox::Allowance;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};
use uuid::Uuid;

use super::view::View;
use crate::{admission::SharedCatalog, telemetry::Parent};

/// One provider of tools, such as an MCP server, as one caller with one set of credentials sees it.
pub trait Upstream: Send + Sync {
    fn view(&self) -> &View;

    /// The namespace of its tools.
    fn name(&self) -> &str {
        &self.view().server
    }

    /// Makes the upstream ready and lists its tools. If it is not needed, a list from a connection that has been
    /// closed will do, and an attempt after a failure is started but not waited for, since it may hang each time.
    fn connect(&self, is_needed: bool) -> BoxFuture<'_, Result<(), Unavailable>>;

    /// For an upstream that lists its tools without a login: whether its login or its client gives a token.
    fn try_login(&self) -> BoxFuture<'_, Result<(), Unavailable>> {
        Box::pin(async { Ok(()) })
    }

    /// In the background, tries a failed upstream again, or renews a list that is out of date.
    fn refresh(&self);

    /// What the upstream offers, now and whenever that changes.
    fn listed(&self) -> watch::Receiver<Arc<Listed>>;

    /// The tool's marks in the present list. `None` if it is not listed.
    fn marks(&self, tool: &str) -> Option<Marks> {
        self.listed().borrow().all.iter().find(|listed| listed.tool.name == tool).map(Definition::marks)
    }

    /// For an upstream that may keep state between calls: its latest connection.
    fn connection_id(&self) -> Option<ConnectionId> {
        None
    }

    /// Dropping the future cancels the call.
    fn call<'a>(&'a self, call: UpstreamCall<'a>) -> BoxFuture<'a, CallResult>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ConnectionId {
    pub(super) upstream: Uuid,
    /// Counts the upstream's connections.
    pub(super) number: u64,
}

impl ConnectionId {
    pub fn replaces(self, earlier: Self) -> bool {
        self.upstream == earlier.upstream && self.number > earlier.number
    }
}

#[derive(Default)]
pub struct Listed {
    pub all: Arc<[Definition]>,
    /// The tools that the caller may use.
    pub offered: Arc<[Definition]>,
    pub instructions: String,
    /// If the upstream is not ready, a sentence that tells a model so.
    pub trouble: Option<String>,
    pub is_starting: bool,
    /// The catalog that was last made of this list and the given others. Most requests ask for the same again.
    pub(super) merged: Mutex<Option<(Vec<Weak<Listed>>, SharedCatalog)>>,
}

impl Listed {
    pub fn starting(server: &str) -> Self {
        Self {
            trouble: Some(format!("The server {server:?} is still starting, so its tools are not here yet.")),
            is_starting: true,
            ..Self::default()
        }
    }

    /// The tools stay, because a call to one of them tries the upstream again.
    pub fn after_failure(&self, server: &str, failure: &Unavailable) -> Self {
        let reason = failure.advice.as_ref().map(|advice| format!(": {advice}")).unwrap_or_default();
        Self {
            all: self.all.clone(),
            offered: self.offered.clone(),
            instructions: self.instructions.clone(),
            trouble: Some(format!("The server {server:?} is down{reason}. Its tools cannot be used for now.")),
            ..Self::default()
        }
    }

    /// Replaces an upstream's list, and wakes its watchers only if something has changed.
    pub fn publish(self, list: &watch::Sender<Arc<Self>>) {
        list.send_if_modified(|known| {
            let is_new =
                (&known.all, &known.instructions, &known.trouble) != (&self.all, &self.instructions, &self.trouble);
            if is_new {
                *known = Arc::new(self);
            }
            is_new
        });
    }
}

#[derive(Clone, Debug, Default)]
pub struct Unavailable {
    /// For the log. Callers do not get it, because it may name the operator's paths and hosts.
    pub cause: String,
    /// What anyone may be told.
    pub advice: Option<String>,
    /// The server's own words. They may quote anything, so only `cellhost doctor` shows them.
    pub quotation: Option<String>,
    /// The limit of the host that is the cause, if one is.
    pub limit: Option<Limit>,
}

impl Unavailable {
    pub fn because(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), ..Self::default() }
    }

    pub fn with_advice(advice: String) -> Self {
        Self { cause: advice.clone(), advice: Some(advice), ..Self::default() }
    }

    pub fn at_limit(limit: Limit) -> Self {
        Self { limit: Some(limit), ..Self::with_advice(format!("the host has reached {limit}")) }
    }

    pub fn for_want_of(credential: &str) -> Self {
        Self::with_advice(format!("it needs the credential {credential:?}, which the request did not bring"))
    }

    pub fn for_callers(&self) -> &str {
        self.advice.as_deref().unwrap_or("the host's log has the cause")
    }
}

#[derive(Clone, Copy)]
pub struct UpstreamCall<'a> {
    pub tool: &'a str,
    pub input: Option<&'a str>,
    pub invocation: Uuid,
    pub span: &'a Parent,
    pub payer: &'a Allowance,
    /// Set if a person is following the call, and can be asked.
    pub user: Option<&'a mpsc::Sender<UpstreamEvent>>,
}

/// What an upstream has to say to the user while it works on a call.
pub enum UpstreamEvent {
    Progress {
        invocation: Uuid,
        text: String,
    },
    /// `request` and the answer are the parameters and the result of MCP's `elicitation/create`.
    Question {
        invocation: Uuid,
        server: String,
        request: Value,
        answer: oneshot::Sender<Value>,
    },
}

/// What the operator's rules need to know of lists of tools, and have to say about them.
pub trait ToolFilter: Send + Sync {
    fn note_listed(&self, server: &str, tools: &[Definition]);

    /// Whether no call of this caller to the tool could ever be sent.
    fn hides(&self, caller: &str, tool: &Definition) -> bool;
}
