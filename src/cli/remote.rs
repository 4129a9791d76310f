//! The flags with which a command reaches a running server.

use std::path::PathBuf;

use cellhost::client::Client;

use crate::plumbing::text_file;

const DEFAULT_URL: &str = "http://127.0.0.1:50051";

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching a server")]
pub struct Remote {
    /// The server's URL [default: http://127.0.0.1:50051, but `run` starts its own server]
    #[arg(long, env = "CELLHOST_SERVER", value_name = "URL")]
    pub server: Option<String>,
    /// A file that holds your bearer token
    #[arg(long, env = "CELLHOST_BEARER_FILE", value_name = "FILE")]
    bearer_file: Option<PathBuf>,
    /// Trust this CA for an https:// server
    #[arg(long, env = "CELLHOST_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Your client certificate
    #[arg(long, env = "CELLHOST_CLIENT_CERT", value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// The private key for --client-cert
    #[arg(long, env = "CELLHOST_CLIENT_KEY", value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl Remote {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let mut client = Client::builder(self.server.as_deref().unwrap_or(DEFAULT_URL));
        if let Some(file) = &self.bearer_file {
            client = client.bearer_token(text_file::read_token(file)?);
        }
        if let Some(file) = &self.ca_cert {
            client = client.ca_certificate(text_file::read(file)?);
        }
        if let Some((certificate, key)) = self.client_cert.as_ref().zip(self.client_key.as_ref()) {
            client = client.identity(text_file::read(certificate)?, text_file::read(key)?);
        }
        Ok(client.connect().await?)
    }
}
