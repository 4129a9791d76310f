//! The Prometheus metrics. Their labels have few values, none of which a caller chooses.

use std::{sync::LazyLock, time::Duration};

use cellhost_frames::Limit;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use super::Subject;

type Labelled<M, C = fn() -> M> = Family<[(&'static str, &'static str); 1], M, C>;

struct Metrics {
    registry: Registry,
    /// By [`Subject`]: how many ended in each way, and how long they took.
    endings: [(Labelled<Counter>, Histogram); 3],
    limits_hit: Labelled<Counter>,
    tokens: Labelled<Counter>,
    resumes: Labelled<Counter>,
    gauges: [Gauge; 6],
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let mut registry = Registry::with_prefix("cellhost");
    let endings = [("cell", "Cells"), ("tool_call", "Tool calls of cells"), ("turn", "Turns")].map(|(name, what)| {
        let (count, duration) = (Labelled::default(), Histogram::new(exponential_buckets(0.00025, 4.0, 12)));
        registry.register(format!("{name}s"), format!("{what} that have ended, by outcome"), count.clone());
        registry.register_with_unit(
            format!("{name}_duration"),
            format!("{what}, from start to end"),
            Unit::Seconds,
            duration.clone(),
        );
        (count, duration)
    });
    let [limits_hit, tokens, resumes] = std::array::from_fn(|_| Labelled::default());
    registry.register(
        "resumes",
        "Resumes of paused runs, by whether the process was kept or replayed",
        resumes.clone(),
    );
    registry.register("limits_hit", "Requests refused and cells ended, by limit", limits_hit.clone());
    registry.register("tokens", "Tokens that turns have used, by kind", tokens.clone());
    super::callers::register(&mut registry);
    let gauges = [
        ("open_sessions", "Sessions that are open"),
        ("open_cells", "Cells that have started and not closed"),
        ("running_turns", "Turns that have started and not ended"),
        ("loaded_conversations", "Conversations that this host has in hand"),
        ("memory_bytes", "The private memory of the server and its cells"),
        ("memory_limit_bytes", "The budget for that memory"),
    ]
    .map(|(name, help)| {
        let gauge = Gauge::default();
        registry.register(name, help, gauge.clone());
        gauge
    });
    Metrics { registry, endings, limits_hit, tokens, resumes, gauges }
});

/// The values that are read from the host at each scrape.
pub struct Gauges {
    pub sessions: usize,
    pub cells: usize,
    pub turns: usize,
    pub conversations: usize,
    pub memory_bytes: usize,
    pub memory_limit_bytes: usize,
}

pub(super) fn count_ending(subject: Subject, outcome: &'static str, took: Duration) {
    let (count, duration) = &METRICS.endings[subject as usize];
    count.get_or_create(&[("outcome", outcome)]).inc();
    duration.observe(took.as_secs_f64());
}

pub fn count_limit(limit: Limit) {
    METRICS.limits_hit.get_or_create(&[("limit", limit.label())]).inc();
}

pub fn count_resume(was_kept: bool) {
    METRICS.resumes.get_or_create(&[("process", if was_kept { "kept" } else { "replayed" })]).inc();
}

pub fn count_tokens(kind: &'static str, tokens: u64) {
    METRICS.tokens.get_or_create(&[("kind", kind)]).inc_by(tokens);
}

pub fn render(Gauges { sessions, cells, turns, conversations, memory_bytes, memory_limit_bytes }: Gauges) -> String {
    for (gauge, value) in
        METRICS.gauges.iter().zip([sessions, cells, turns, conversations, memory_bytes, memory_limit_bytes])
    {
        gauge.set(value.try_into().unwrap_or(i64::MAX));
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = encode(&mut text, &METRICS.registry);
    text
}
