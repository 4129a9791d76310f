//! The flags of a server that others call: credentials, quotas, telemetry and shutdown.

use std::{collections::HashMap, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{bail, ensure};

use super::settings::{HostSettings, count, size, time};
use crate::{
    admission::Quotas,
    server::{Access, Address, Config, TlsFiles},
};

#[derive(clap::Args)]
pub struct ServerSettings {
    /// A TOML file of settings, whose keys are the names of these flags
    #[arg(long, env = "CELLHOST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    access: AccessSettings,
    #[command(flatten)]
    pub operations: Operations,
    #[command(flatten)]
    settings: HostSettings,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Who may call")]
struct AccessSettings {
    /// Callers' bearer tokens: a name and a token on each line
    #[arg(long, env = "CELLHOST_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Accept JWTs that this identity provider has signed
    #[arg(long, env = "CELLHOST_JWT_ISSUER", value_name = "URL")]
    jwt_issuer: Option<String>,
    /// The audience that a JWT must be for
    #[arg(long, env = "CELLHOST_JWT_AUDIENCE", value_name = "NAME")]
    jwt_audience: Option<String>,
    /// The provider's keys, as a JWKS [default: those that its OpenID configuration names]
    #[arg(long, env = "CELLHOST_JWT_KEYS", value_name = "FILE|URL")]
    jwt_keys: Option<String>,
    /// The claim of a JWT that is the caller's name
    #[arg(long, env = "CELLHOST_JWT_CALLER_CLAIM", value_name = "NAME", default_value = "sub")]
    jwt_caller_claim: String,
    /// The admin service's own token
    #[arg(long, env = "CELLHOST_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
    /// Serve TLS with this certificate chain, in PEM form
    #[arg(long, env = "CELLHOST_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The private key for --tls-cert
    #[arg(long, env = "CELLHOST_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Accept client certificates that this CA has signed. The common name is the caller's name
    #[arg(long, env = "CELLHOST_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Open a second listener that serves only Codex's code-mode protocol, without credentials: grpc://IP:PORT
    #[arg(long, env = "CELLHOST_CODE_MODE_LISTEN", value_name = "URL")]
    code_mode_listen: Option<Address>,
    /// Serve TLS on the --code-mode-listen address with this certificate chain
    #[arg(long, env = "CELLHOST_CODE_MODE_TLS_CERT", value_name = "FILE")]
    code_mode_tls_cert: Option<PathBuf>,
    /// The private key for --code-mode-tls-cert
    #[arg(long, env = "CELLHOST_CODE_MODE_TLS_KEY", value_name = "FILE")]
    code_mode_tls_key: Option<PathBuf>,
    /// Allow a listener without credentials on an address other than loopback
    #[arg(long, env = "CELLHOST_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
    /// The most sessions that each named caller may have
    #[arg(long, env = "CELLHOST_CALLER_MAX_SESSIONS", value_name = "COUNT", value_parser = count)]
    caller_max_sessions: Option<usize>,
    /// The most open cells that each named caller may have
    #[arg(long, env = "CELLHOST_CALLER_MAX_CELLS", value_name = "COUNT", value_parser = count)]
    caller_max_cells: Option<usize>,
    /// The most memory that each named caller may use, counting its cells and all that the host holds for it
    #[arg(long, env = "CELLHOST_CALLER_MAX_MEMORY", value_name = "SIZE", value_parser = size)]
    caller_max_memory: Option<usize>,
    /// The most running turns that each named caller may have
    #[arg(long, env = "CELLHOST_CALLER_MAX_TURNS", value_name = "COUNT", value_parser = count)]
    caller_max_turns: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Operations")]
pub struct Operations {
    /// What to log, such as debug or warn,cellhost::agent=debug [default: info for serve, else warn]
    #[arg(long, env = "CELLHOST_LOG", value_name = "FILTER", value_parser = log_filter)]
    pub log: Option<String>,
    /// The form of log lines, which go to standard error
    #[arg(long, env = "CELLHOST_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Serve /metrics and /healthz here, over plain HTTP and without credentials
    #[arg(long, env = "CELLHOST_METRICS_LISTEN", value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// Export traces to this OTLP/HTTP endpoint, such as http://127.0.0.1:4318/v1/traces
    #[arg(long, env = "CELLHOST_OTEL_TRACE_EXPORTER", value_name = "URL")]
    pub otel_trace_exporter: Option<String>,
    /// Ping a peer that has been silent for this long, and disconnect it if it does not answer within the same time
    #[arg(long, env = "CELLHOST_KEEP_ALIVE", value_name = "TIME", value_parser = time, default_value = "30s")]
    keep_alive: Duration,
    /// After SIGTERM, keep accepting work for this long while the health check already reports NOT_SERVING
    #[arg(long, env = "CELLHOST_SHUTDOWN_DELAY", value_name = "TIME", value_parser = time)]
    shutdown_delay: Option<Duration>,
    /// After the shutdown delay, give running cells and turns this long to finish
    #[arg(long, env = "CELLHOST_SHUTDOWN_GRACE", value_name = "TIME", value_parser = time, default_value = "25s")]
    shutdown_grace: Duration,
}

pub fn log_filter(text: &str) -> Result<String, String> {
    tracing_subscriber::EnvFilter::try_new(text).map(|_| text.into()).map_err(|error| error.to_string())
}

impl ServerSettings {
    /// The files that hold secrets.
    pub fn files(&self) -> Vec<PathBuf> {
        let AccessSettings { token_file, admin_token_file, tls_key, code_mode_tls_key, .. } = &self.access;
        [&self.config, token_file, admin_token_file, tls_key, code_mode_tls_key]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }

    pub fn into_config(self, quotas_by_caller: HashMap<String, Quotas>) -> anyhow::Result<Config> {
        let Self { access, operations, settings, config: _ } = self;
        Ok(Config {
            access: access.resolve(quotas_by_caller)?,
            metrics_address: operations.metrics_listen,
            keep_alive: operations.keep_alive,
            shutdown_delay: operations.shutdown_delay.unwrap_or_default(),
            shutdown_grace: operations.shutdown_grace,
            ..settings.into_config()?
        })
    }
}

impl AccessSettings {
    fn resolve(self, quotas_by_caller: HashMap<String, Quotas>) -> anyhow::Result<Access> {
        let code_mode_address = match self.code_mode_listen {
            Some(Address::Stdio | Address::Unix(_)) => bail!("--code-mode-listen takes grpc://IP:PORT"),
            Some(Address::Tcp(address)) => Some(address),
            None => None,
        };
        let code_mode_tls = tls_files("--code-mode-tls", self.code_mode_tls_cert, self.code_mode_tls_key, None)?;
        ensure!(
            code_mode_tls.is_none() || code_mode_address.is_some(),
            "--code-mode-tls-cert needs --code-mode-listen"
        );
        let jwt = match (self.jwt_issuer, self.jwt_audience, self.jwt_keys) {
            (Some(issuer), Some(audience), keys) => {
                Some(crate::server::JwtOptions { issuer, audience, keys, caller_claim: self.jwt_caller_claim })
            }
            (None, None, None) => None,
            _ => bail!("JWTs need both --jwt-issuer and --jwt-audience"),
        };
        Ok(Access {
            jwt,
            allow_unauthenticated: self.allow_unauthenticated,
            tls: tls_files("--tls", self.tls_cert, self.tls_key, self.tls_client_ca)?,
            token_file: self.token_file,
            admin_token_file: self.admin_token_file,
            code_mode_address,
            code_mode_tls,
            quotas: Quotas {
                sessions: self.caller_max_sessions,
                cells: self.caller_max_cells,
                memory_bytes: self.caller_max_memory,
                turns: self.caller_max_turns,
            },
            quotas_by_caller,
        })
    }
}

fn tls_files(
    prefix: &str,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    client_ca: Option<PathBuf>,
) -> anyhow::Result<Option<TlsFiles>> {
    match (certificate, key, client_ca) {
        (Some(certificate), Some(key), client_ca) => Ok(Some(TlsFiles { certificate, key, client_ca })),
        (None, None, None) => Ok(None),
        _ => bail!("TLS needs both {prefix}-cert and {prefix}-key"),
    }
}
