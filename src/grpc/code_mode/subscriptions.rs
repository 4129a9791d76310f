//! Routes each tool call to one of a session's subscriptions.

use std::collections::{HashSet, VecDeque};

use cellhost_catalog::Tool;
use cellhost_frames::Limit;
use uuid::Uuid;

use super::decode::check_tool_name;
use crate::{
    admission::Refusal,
    grpc::{codex as pb, replies::Replies},
    host::Credit,
};

const MAX_SUBSCRIPTIONS: usize = 128;
const MAX_FILTERED_TOOLS: usize = 64;

/// The tools that a subscription wants. An empty filter wants all.
pub struct Filter(Vec<pb::ToolName>);

impl Filter {
    pub fn new(names: Vec<pb::ToolName>) -> Result<Self, Refusal> {
        if names.len() > MAX_FILTERED_TOOLS {
            return Err(Refusal::TooLarge {
                field: "tool_names".into(),
                limit: Limit::SubscriptionFilter(MAX_FILTERED_TOOLS),
            });
        }
        names.iter().try_for_each(check_tool_name).map_err(|refusal| refusal.within("tool_names"))?;
        Ok(Self(names))
    }

    fn matches(&self, tool: &Tool) -> bool {
        let wanted =
            |name: &pb::ToolName| name.name == tool.name && namespace(&name.namespace) == namespace(&tool.namespace);
        self.0.is_empty() || self.0.iter().any(wanted)
    }
}

fn namespace(spelling: &Option<String>) -> &str {
    spelling.as_deref().filter(|name| *name != "functions").unwrap_or_default()
}

struct Subscription {
    id: Uuid,
    filter: Filter,
    calls: Replies<pb::ToolCall>,
    unanswered: HashSet<Uuid>,
}

/// Ordered by when each subscription last got a call, least recent first.
#[derive(Default)]
pub struct Subscriptions(VecDeque<Subscription>);

impl Subscriptions {
    pub fn add(&mut self, id: Uuid, filter: Filter, calls: Replies<pb::ToolCall>) -> Result<(), Refusal> {
        if self.0.len() >= MAX_SUBSCRIPTIONS {
            return Err(Refusal::Exhausted(Limit::SessionSubscriptions(MAX_SUBSCRIPTIONS)));
        }
        self.0.push_back(Subscription { id, filter, calls, unanswered: HashSet::new() });
        Ok(())
    }

    /// Returns the calls that the subscription leaves unanswered.
    pub fn remove(&mut self, id: Uuid) -> HashSet<Uuid> {
        self.take(|subscription| subscription.id == id).map(|subscription| subscription.unanswered).unwrap_or_default()
    }

    pub fn reach(&self, tool: &Tool) -> Result<(), String> {
        if self.0.iter().any(|subscription| subscription.filter.matches(tool)) {
            return Ok(());
        }
        Err(format!("no code-mode tool subscription is available for {}", tool.name))
    }

    pub fn route(&mut self, tool: &Tool, invocation: Uuid, call: pb::ToolCall, credit: Option<Credit>) {
        if let Some(mut subscription) = self.take(|subscription| subscription.filter.matches(tool)) {
            subscription.unanswered.insert(invocation);
            subscription.calls.send(call, credit);
            self.0.push_back(subscription);
        }
    }

    /// Notes that a call was answered or cancelled.
    pub fn settle(&mut self, invocation: Uuid) {
        self.0.iter_mut().any(|subscription| subscription.unanswered.remove(&invocation));
    }

    fn take(&mut self, wanted: impl Fn(&Subscription) -> bool) -> Option<Subscription> {
        self.0.remove(self.0.iter().position(wanted)?)
    }
}
