//! OpenTelemetry spans, and the guard that ends one and counts it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span as _, SpanContext, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider, Span},
};

use super::metrics::count_ending;
use crate::http_client;

const HEADER: &str = "traceparent";
const EXPORT_TIME: Duration = Duration::from_secs(10);
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Unset unless traces are exported, and then a span costs nothing.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Sends spans in batches, from a thread and a bounded queue of its own. Dropping it sends the rest.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `url` takes OTLP/HTTP as JSON. Call this outside the runtime, since its HTTP client blocks.
    pub fn start(url: &url::Url) -> anyhow::Result<Self> {
        let url = if url.path() == "/" { url.join("v1/traces")? } else { url.clone() };
        let client = reqwest::blocking::Client::builder()
            .tls_backend_preconfigured(http_client::tls(&url)?)
            .timeout(EXPORT_TIME)
            .build()?;
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(client)
            .with_protocol(Protocol::HttpJson)
            .with_endpoint(url)
            .build()?;
        let resource = Resource::builder().with_service_name("cellhost").build();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        TRACER.get_or_init(|| provider.tracer("cellhost"));
        Ok(Self(provider))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIME) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}

/// The span that a caller's request belongs to.
#[derive(Clone, Debug, Default)]
pub struct Parent(Option<Arc<SpanContext>>);

impl Parent {
    pub fn from_header(traceparent: Option<&str>) -> Self {
        Self(traceparent.filter(|_| TRACER.get().is_some()).map(|value| {
            let context =
                TraceContextPropagator::new().extract(&HashMap::from([(HEADER.to_owned(), value.to_owned())]));
            Arc::new(context.span().span_context().clone())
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
        Self { subject, began: Instant::now(), outcome: "cancelled", span }
    }

    pub fn as_parent(&self) -> Parent {
        Parent(self.span.as_ref().map(|span| Arc::new(span.span_context().clone())))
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
