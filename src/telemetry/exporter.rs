//! Where spans go, as `--otel-trace-exporter` and the standard `OTEL_*` variables say.
//!
//! The OpenTelemetry crates read the variables for headers, compression, sampling, batching and the resource.

use std::{env, path::Path, time::Duration};

use anyhow::{Context, bail};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::warn;
use url::Url;

use super::spans::TRACER;
use crate::plumbing::{http_client, text_file};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const EXPORT_TIME: Duration = Duration::from_secs(10);
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Sends spans in batches, from a thread and a bounded queue of its own. Dropping it sends the rest.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `flag` is the value of `--otel-trace-exporter`. Call this outside the runtime, since its HTTP client blocks.
    ///
    /// The variables may be set for every program on a machine, so a bad one is a warning and never stops the start.
    pub fn start(flag: Option<&str>) -> anyhow::Result<Option<Self>> {
        let flagged = flag.map(trace_endpoint).transpose().context("--otel-trace-exporter")?;
        Ok(Self::as_configured(flagged).unwrap_or_else(|error| {
            warn!("no traces are exported: {error:#}");
            None
        }))
    }

    fn as_configured(flagged: Option<Url>) -> anyhow::Result<Option<Self>> {
        let exporters = variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase());
        let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        if is_disabled || exporters.as_deref() == Some("none") {
            return match flagged {
                Some(_) => bail!("OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns --otel-trace-exporter off"),
                None => Ok(None),
            };
        }
        let (url, usual_protocol) = match flagged {
            Some(url) if url.path() == "/" => (url.join("v1/traces")?, Protocol::HttpJson),
            Some(url) => (url, Protocol::HttpJson),
            None if exporters.as_ref().is_some_and(|names| !names.split(',').any(|name| name.trim() == "otlp")) => {
                bail!("OTEL_TRACES_EXPORTER can only be otlp or none")
            }
            None => match endpoint_in_variables(exporters.is_some())? {
                Some(url) => (url, Protocol::HttpBinary),
                None => return Ok(None),
            },
        };
        let protocol = match otlp_variable("PROTOCOL").as_deref() {
            Some("http/protobuf") => Protocol::HttpBinary,
            Some("http/json") => Protocol::HttpJson,
            Some(other) => {
                warn!(
                    "the OTLP protocol {other:?} has no effect: traces go over HTTP, which collectors take on port 4318"
                );
                usual_protocol
            }
            None => usual_protocol,
        };
        if otlp_variable("CLIENT_CERTIFICATE").is_some() {
            warn!(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE has no effect; send credentials in OTEL_EXPORTER_OTLP_HEADERS"
            );
        }
        if variable("OTEL_PROPAGATORS").is_some_and(|names| !names.contains("tracecontext")) {
            warn!("OTEL_PROPAGATORS has no effect: only traceparent and tracestate are read");
        }
        let exporter = SpanExporter::builder().with_http().with_http_client(client(&url)?);
        let exporter = exporter.with_protocol(protocol).with_endpoint(url).build()?;
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource()).build();
        TRACER.get_or_init(|| provider.tracer("cellhost"));
        Ok(Some(Self(provider)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIME) {
            warn!("the last spans were not exported: {error}");
        }
    }
}

pub fn trace_endpoint(text: &str) -> anyhow::Result<Url> {
    Url::parse(text).ok().filter(http_client::is_web).context("this is not a URL that starts with http:// or https://")
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The trace-specific variable takes precedence over the variable for all signals.
fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn endpoint_in_variables(is_wanted: bool) -> anyhow::Result<Option<Url>> {
    let base = variable("OTEL_EXPORTER_OTLP_ENDPOINT").or_else(|| is_wanted.then(|| DEFAULT_ENDPOINT.into()));
    let url = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        .or_else(|| Some(format!("{}/v1/traces", base?.trim_end_matches('/'))));
    url.as_deref()
        .map(trace_endpoint)
        .transpose()
        .context("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT")
}

fn client(url: &Url) -> anyhow::Result<reqwest::blocking::Client> {
    let timeout = otlp_variable("TIMEOUT").map(|millis| millis.parse().map(Duration::from_millis)).transpose();
    let timeout =
        timeout.context("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT or OTEL_EXPORTER_OTLP_TIMEOUT")?.unwrap_or(EXPORT_TIME);
    let ca = otlp_variable("CERTIFICATE").map(|file| text_file::read(Path::new(&file))).transpose()?;
    let tls = http_client::tls(url.scheme() == "https", ca.as_deref())?;
    let builder = reqwest::blocking::Client::builder().tls_backend_preconfigured(tls).timeout(timeout);
    let builder = if http_client::is_loopback(url) { builder.no_proxy() } else { builder };
    Ok(builder.build()?)
}

fn resource() -> Resource {
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
    if is_named { Resource::builder() } else { Resource::builder().with_service_name("cellhost") }.build()
}
