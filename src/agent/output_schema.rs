//! The form that a caller wants a turn's final text to have. Codex hands it to the model, but does not check the answer.

use std::sync::Arc;

use cellhost_frames::SchemaCheck;
use cellhost_sandbox::{Failure, FailureKind};
use serde_json::Value;

use super::{
    error::{ErrorKind, TurnError},
    events::{Status, TurnResult},
    schema_text::read_schema,
};
use crate::{
    admission::{Caller, Refusal},
    host::Host,
};

const FIELD: &str = "output_schema_json";

/// JSON text.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct OutputSchema(Arc<str>);

impl OutputSchema {
    pub fn new(text: &str) -> Result<Self, Refusal> {
        read_schema(FIELD, text).map(|_| Self(text.into()))
    }

    pub(super) fn json(&self) -> Value {
        read_schema(FIELD, &self.0).unwrap_or_default()
    }

    /// Refuses a schema that cannot be used, before a turn is spent on it.
    pub(super) async fn compile(&self, host: &Host, caller: &Caller) -> Result<(), Refusal> {
        let _slot = host.admit_cell(caller)?;
        self.check(host, caller, None).await.map_err(|Failure { kind, message, .. }| match kind {
            FailureKind::Exception => Refusal::invalid(FIELD, message),
            FailureKind::Unavailable | FailureKind::Stopped => Refusal::Starved(message),
            _ => Refusal::invalid(FIELD, format_args!("is too costly to compile ({message})")),
        })
    }

    /// Gives a completed turn its `output_json`, or fails it.
    pub(super) async fn apply(&self, host: &Host, caller: &Caller, result: &mut TurnResult) {
        if result.status != Status::Completed {
            return;
        }
        let Err(Failure { kind, message, .. }) = self.check(host, caller, Some(result.text.clone())).await else {
            result.output_json = Some(result.text.trim().into());
            return;
        };
        let is_mismatch = kind == FailureKind::Exception;
        let problem =
            if is_mismatch { message } else { format!("could not be checked against the schema ({message})") };
        let error = TurnError::new(ErrorKind::InvalidOutput, format!("the final text {problem}"));
        result.status = Status::Failed(TurnError { retryable: is_mismatch, ..error });
    }

    async fn check(&self, host: &Host, caller: &Caller, instance: Option<String>) -> Result<(), Failure> {
        let check = SchemaCheck { schema: self.0.to_string(), instance, is_tool_input: false };
        host.check_schema(caller, check, None).await.0.map(drop)
    }
}
