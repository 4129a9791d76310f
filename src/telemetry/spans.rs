//! OpenTelemetry spans, and the guard that ends one and counts it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span as _, SpanContext, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SdkTracer, Span},
};

use super::metrics::count_ending;

const HEADER: &str = "traceparent";

/// Set only if traces are exported. While it is unset, spans cost nothing.
pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// The span that a caller's request belongs to.
#[derive(Clone, Debug, Default)]
pub struct Parent(Option<Arc<SpanContext>>);

impl Parent {
    /// `values_of` gives every value that the request has for a header.
    pub fn from_headers<'a>(values_of: impl Fn(&str) -> Vec<&'a str>) -> Self {
        Self((!values_of(HEADER).is_empty()).then(|| {
            let headers =
                HashMap::from([HEADER, "tracestate"].map(|name| (name.to_owned(), values_of(name).join(","))));
            Arc::new(TraceContextPropagator::new().extract(&headers).span().span_context().clone())
        }))
    }

    fn context(&self) -> Context {
        self.0.as_deref().cloned().map_or_else(Context::new, |parent| Context::new().with_remote_span_context(parent))
    }

    pub fn header(&self) -> Option<String> {
        self.0.as_ref()?;
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.context(), &mut headers);
        headers.remove(HEADER)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Cell,
    ToolCall,
    Turn,
}

/// Times one cell, call or turn. If it is dropped without [`Watch::end`], the outcome is "cancelled".
#[derive(Debug)]
pub struct Watch {
    subject: Subject,
    began: Instant,
    outcome: &'static str,
    span: Option<Box<Span>>,
    /// A host that exports no spans still passes its caller's trace on.
    parent: Parent,
}

impl Watch {
    /// `name` is the subject's id or, for a call, its tool.
    pub fn start(subject: Subject, parent: &Parent, name: &str) -> Self {
        let span = TRACER.get().map(|tracer| {
            let (title, key) = match subject {
                Subject::Cell => ("cell", "cellhost.execution_id"),
                Subject::ToolCall => ("tool_call", "gen_ai.tool.name"),
                Subject::Turn => ("turn", "cellhost.turn_id"),
            };
            let mut span = tracer.start_with_context(title, &parent.context());
            span.set_attribute(KeyValue::new(key, name.to_owned()));
            Box::new(span)
        });
        Self { subject, began: Instant::now(), outcome: "cancelled", span, parent: parent.clone() }
    }

    /// Sets an attribute of the span, unless its value is empty.
    pub fn note(&mut self, key: &'static str, value: &str) {
        if let Some(span) = self.span.as_mut().filter(|_| !value.is_empty()) {
            span.set_attribute(KeyValue::new(key, value.to_owned()));
        }
    }

    pub fn note_tokens(&mut self, [input, output]: [u64; 2]) {
        let counts = [("gen_ai.usage.input_tokens", input), ("gen_ai.usage.output_tokens", output)];
        self.span
            .iter_mut()
            .for_each(|span| span.set_attributes(counts.map(|(key, count)| KeyValue::new(key, count as i64))));
    }

    pub fn as_parent(&self) -> Parent {
        match &self.span {
            Some(span) => Parent(Some(Arc::new(span.span_context().clone()))),
            None => self.parent.clone(),
        }
    }

    pub fn end(mut self, outcome: &'static str) {
        self.outcome = outcome;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        count_ending(self.subject, self.outcome, self.began.elapsed());
        if let Some(span) = &mut self.span {
            span.set_attribute(KeyValue::new("cellhost.outcome", self.outcome));
            if !matches!(self.outcome, "completed" | "cancelled" | "paused") {
                span.set_status(Status::error(self.outcome));
            }
        }
    }
}
