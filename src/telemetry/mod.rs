//! Metrics and traces. Neither carries a source, a prompt or tool data.

mod metrics;
mod spans;

pub use self::{
    metrics::{Gauges, count_limit, count_resume, count_tokens, render},
    spans::{Exporter, Parent, Subject, Watch},
};
