//! Warns of `CELLHOST_*` variables that no command reads.

use std::env;

use tracing::warn;

use crate::upstreams::ANCESTORS_VARIABLE;

pub fn warn_of_unknown(command: impl FnOnce() -> clap::Command) {
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let ours = names.filter(|name| name.starts_with("CELLHOST_") && name != ANCESTORS_VARIABLE);
    let ours: Vec<_> = ours.filter(|name| !is_from_kubernetes(name)).collect();
    if ours.is_empty() {
        return;
    }
    let mut command = command();
    command.build();
    let flags = command.get_subcommands().chain([&command]).flat_map(clap::Command::get_arguments);
    let known: Vec<_> = flags.filter_map(|flag| flag.get_env()?.to_str()).collect();
    for name in ours.iter().filter(|name| !known.contains(&name.as_str())) {
        let nearest = known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, name)).unwrap_or(&"");
        warn!("the variable {name:?} has no effect; the nearest setting is {nearest}");
    }
}

/// Kubernetes gives each pod variables such as `CELLHOST_PORT` for a service that is named cellhost.
fn is_from_kubernetes(name: &str) -> bool {
    name.ends_with("_SERVICE_HOST") || name.split('_').any(|word| word == "PORT")
}
