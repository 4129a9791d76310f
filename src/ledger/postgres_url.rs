//! Makes a `postgres://` URL mean to the driver what it means to libpq.

use std::env;

use anyhow::{Context, bail};
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
use tracing::warn;
use url::Url;

/// The parameters that the driver reads.
const KNOWN: [&str; 18] = [
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];
const MODE: [&str; 2] = ["sslmode", "ssl-mode"];
const ROOT: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];

/// No message quotes a value, because any may be a password.
pub fn options(location: &str) -> anyhow::Result<PgConnectOptions> {
    let mut url = Url::parse(location).ok().context("it is not a valid URL")?;
    let mut pairs: Vec<_> = url.query_pairs().into_owned().collect();
    for (key, _) in pairs.extract_if(.., |(key, _)| !KNOWN.contains(&&**key) && !key.starts_with("options[")) {
        // Only libpq's own names are safe to show: the rest of a password with a `&` in it also lands here.
        let is_libpqs = ["ssl", "gss", "keepalives", "connect_", "channel_", "target_", "require_", "tcp_", "client_"]
            .iter()
            .any(|start| key.starts_with(start));
        warn!("--ledger: {} is not supported, and has no effect", if is_libpqs { &key } else { "a parameter" });
    }
    let given = |names: &[&str], variable| {
        let in_url = pairs.iter().rfind(|(key, _)| names.contains(&&**key)).map(|(_, value)| value.clone());
        in_url.or_else(|| env::var(variable).ok()).filter(|value| !value.is_empty())
    };
    let default_root = || Some(env::home_dir()?.join(".postgresql/root.crt")).filter(|file| file.exists());
    let root = given(&ROOT, "PGSSLROOTCERT").or_else(|| Some(default_root()?.to_str()?.into()));
    let mode = given(&MODE, "PGSSLMODE").map(|mode| mode.to_lowercase());
    let (mode, root) = match (mode.as_deref(), root) {
        // The driver always trusts the system's CAs, and an empty file adds none.
        (None | Some("verify-full"), Some(root)) if root == "system" => (Some("verify-full"), Some("/dev/null".into())),
        (_, Some(root)) if root == "system" => bail!("sslrootcert=system needs sslmode=verify-full"),
        (Some("require"), Some(root)) => (Some("verify-ca"), Some(root)),
        other => other,
    };
    // The later of two parameters counts.
    pairs.extend(mode.map(|mode| ("sslmode".into(), mode.into())));
    pairs.extend(root.map(|root| ("sslrootcert".into(), root)));
    url.query_pairs_mut().clear().extend_pairs(pairs);
    let options: PgConnectOptions = url.as_str().parse().ok().context("it is not a valid URL")?;
    // PgBouncer refuses a connection that sets this, and the ledger has no floats.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}
