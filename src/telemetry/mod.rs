//! Metrics and traces. Neither carries a source, a prompt or tool data.

mod callers;
mod exporter;
mod metrics;
mod spans;

pub use self::{
    callers::{count_callers_call, count_callers_tokens, count_callers_turn},
    exporter::{Exporter, trace_endpoint},
    metrics::{Gauges, count_limit, count_resume, count_tokens, render},
    spans::{Parent, Subject, Watch},
};
