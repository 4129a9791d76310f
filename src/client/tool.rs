//! A tool: what a script is told about it, and the handler that carries it out.

use std::{fmt, pin::Pin, sync::Arc};

use futures_util::TryFutureExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::pb;

/// A tool's failure. The script's promise rejects with its text.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

/// A [`ToolError`] that gives the script's `Error` further properties, such as `code`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ToolFailure {
    pub(super) message: String,
    pub(super) fields: serde_json::Map<String, Value>,
    pub(super) kind: FailureKind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum FailureKind {
    Delivery(pb::CallStatus),
    NeedsApproval,
}

impl ToolFailure {
    /// A failure with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            fields: Default::default(),
            kind: FailureKind::Delivery(pb::CallStatus::Failed),
        }
    }

    /// A failure of a call that was not carried out. The script's `error.delivery` is `"not_sent"`.
    pub fn not_sent(message: impl Into<String>) -> Self {
        Self { kind: FailureKind::Delivery(pb::CallStatus::NotSent), ..Self::new(message) }
    }

    /// A failure of a call that may have taken effect. The script's `error.delivery` is `"unknown"`.
    pub fn unknown(message: impl Into<String>) -> Self {
        Self { kind: FailureKind::Delivery(pb::CallStatus::Unknown), ..Self::new(message) }
    }

    /// Holds the call for an approval. If that is given, the handler runs again, with [`ToolCall::approved`] set.
    pub fn needs_approval() -> Self {
        Self { kind: FailureKind::NeedsApproval, ..Self::new("the call needs an approval") }
    }

    /// Adds a property.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.fields.insert(name.into(), value.into());
        self
    }
}

pub(super) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A function that scripts call as `tools.<name>(input)`.
#[derive(Clone)]
#[must_use]
pub struct Tool {
    pub(super) definition: pb::Tool,
    pub(super) format: pb::ResultFormat,
    handler: Arc<dyn Fn(ToolCall) -> Boxed<Result<String, ToolError>> + Send + Sync>,
}

/// One call, as its handler gets it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ToolCall {
    /// Unique to this call.
    pub invocation_id: String,
    /// The script's argument, if it passed one.
    pub input: Option<Value>,
    /// The same, as the script wrote it.
    pub input_json: Option<String>,
    /// The call has been approved.
    pub approved: bool,
    /// Cancelled when nobody waits for the result any more: the call was withdrawn, or its cell or session closed.
    pub cancellation: CancellationToken,
}

impl ToolCall {
    /// The input as a `T`. A missing input reads as `null`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.input_json.as_deref().unwrap_or("null"))
    }
}

impl Tool {
    /// A tool whose calls run `handler`, each in a task of its own.
    pub fn new<F>(name: impl Into<String>, handler: impl Fn(ToolCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Value, ToolError>> + Send + 'static,
    {
        Self::with_json_text(name, move |call| handler(call).map_ok(|value| value.to_string()))
    }

    /// As [`Self::new`], for a handler that returns JSON text. With that and [`ToolCall::input_json`], a whole number
    /// of more than 64 bits stays exact.
    pub fn with_json_text<F>(name: impl Into<String>, handler: impl Fn(ToolCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, ToolError>> + Send + 'static,
    {
        Self {
            definition: pb::Tool { name: name.into(), kind: pb::ToolKind::Function.into(), ..Default::default() },
            format: pb::ResultFormat::Json,
            handler: Arc::new(move |call| Box::pin(handler(call))),
        }
    }

    /// A tool without a handler, for a [`Run`](super::Run) or a description. In a session, its calls fail.
    pub fn declared(name: impl Into<String>) -> Self {
        Self::new(name, |_| async { Err(ToolFailure::not_sent("this tool has no handler").into()) })
    }

    /// Scripts then call it as `tools.<namespace>__<name>`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.definition.namespace = namespace.into();
        self
    }

    /// What scripts read in `ALL_TOOLS`.
    pub fn description(mut self, description: impl Into<String>) -> Self {
        self.definition.description = description.into();
        self
    }

    /// A JSON Schema of the input.
    pub fn input_schema(mut self, schema: &Value) -> Self {
        self.definition.input_schema_json = schema.to_string();
        self
    }

    /// A JSON Schema of the result.
    pub fn output_schema(mut self, schema: &Value) -> Self {
        self.definition.output_schema_json = schema.to_string();
        self
    }

    /// Marks the input as free text, which the handler gets as a JSON string.
    pub fn freeform(mut self) -> Self {
        self.definition.set_kind(pb::ToolKind::Freeform);
        self
    }

    /// Tells the model that the tool changes nothing.
    pub fn read_only(mut self) -> Self {
        self.definition.read_only = true;
        self
    }

    /// Tells the model that the tool may delete or overwrite something.
    pub fn destructive(mut self) -> Self {
        self.definition.destructive = true;
        self
    }

    /// Holds every call for an approval. The handler runs only once that is given.
    pub fn ask(mut self) -> Self {
        self.definition.ask = true;
        self
    }

    /// Marks the results as MCP `CallToolResult`s. `text()` then leaves out a `content` that only repeats
    /// `structuredContent`.
    pub fn mcp_results(mut self) -> Self {
        (self.format, self.definition.gives_mcp_results) = (pb::ResultFormat::Mcp, true);
        self
    }

    /// Runs the handler to its end, and returns its JSON or the text of its failure.
    pub(super) async fn run(
        &self,
        pb::ToolCall { invocation_id, input_json, approved, .. }: pb::ToolCall,
        cancellation: CancellationToken,
    ) -> Result<String, ToolFailure> {
        let input = input_json.as_deref().map(serde_json::from_str).transpose();
        let input = input.map_err(|error| ToolFailure::not_sent(format!("the tool's input is not JSON: {error}")))?;
        let handler = self.handler.clone();
        // The handler runs in its own task, so that a panic fails only this call.
        let result = tokio::spawn(async move {
            handler(ToolCall { invocation_id, input, input_json, approved, cancellation }).await
        })
        .await;
        result
            .map_err(|_| ToolFailure::unknown("the tool's handler panicked"))?
            .map_err(|error| error.downcast().map_or_else(|other| ToolFailure::new(other.to_string()), |own| *own))
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.definition.name).finish_non_exhaustive()
    }
}
