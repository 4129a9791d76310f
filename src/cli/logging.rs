//! Sets up the log.

use std::io::{self, IsTerminal};

use tracing::{Level, level_filters::LevelFilter, warn};
use tracing_subscriber::{EnvFilter, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use super::server_settings::LogFormat;

pub fn start(asked: Option<&str>, default_level: &str, format: LogFormat) {
    let (filter, mistakes) = mend(asked.unwrap_or_default(), default_level);
    // At debug and trace level, other crates log the headers and bodies that pass through them. rmcp does so at every
    // level, and sqlx warns with the values of a URL and the lines of a password file. This filter keeps those events
    // out of the log.
    let own_detail_only = filter_fn(|event| {
        let quotes_secrets = ["rmcp", "sqlx_postgres::options"].iter().any(|name| event.target().starts_with(name));
        event.target().starts_with("cellhost") || (*event.level() <= Level::INFO && !quotes_secrets)
    });
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(filter)).with_writer(io::stderr);
    // A failure to write would be reported on the same closed pipe, with a panic.
    let logs = logs.log_internal_errors(false);
    match format {
        LogFormat::Json => logs.json().flatten_event(true).finish().with(own_detail_only).init(),
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).finish().with(own_detail_only).init(),
    }
    for (word, level) in mistakes {
        warn!(
            "--log: {word:?} is not a level, so {level} is used; the levels are off, error, warn, info, debug and trace"
        );
    }
}

/// A log filter treats any word that is not a level as a module name, which silences all other modules. Returns the
/// filter with a level in place of each such word, and each replaced word with its level.
fn mend<'a>(filter: &'a str, default_level: &'a str) -> (String, Vec<(&'a str, &'a str)>) {
    let mut mistakes = Vec::new();
    let directives = filter.split(',').map(str::trim).filter(|directive| !directive.is_empty()).map(|directive| {
        let names_module = directive.contains(['=', ':', '[']) || directive.starts_with("cellhost");
        if names_module || directive.parse::<LevelFilter>().is_ok() {
            return directive;
        }
        let level = if directive.eq_ignore_ascii_case("warning") { "warn" } else { default_level };
        mistakes.push((directive, level));
        level
    });
    let filter = directives.collect::<Vec<_>>().join(",");
    (if filter.is_empty() { default_level.into() } else { filter }, mistakes)
}
