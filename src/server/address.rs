//! The forms of `--listen`.

use std::{net::SocketAddr, str::FromStr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(std::path::PathBuf),
    Stdio,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot listen on {0:?}: expected grpc://IP:PORT, such as grpc://127.0.0.1:50051, grpc+unix://PATH or grpc+stdio://"
)]
pub struct BadAddress(String);

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        if matches!(text, "grpc+stdio://" | "stdio://" | "stdio") {
            return Ok(Self::Stdio);
        }
        if let Some(path) = text.strip_prefix("grpc+unix://").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        let address = text.strip_prefix("grpc://").and_then(|address| address.parse().ok());
        address.map(Self::Tcp).ok_or_else(|| BadAddress(text.into()))
    }
}
