//! The Rust client of cellhost, a service that runs model-written JavaScript in confined processes.
//!
//! See [`client`]. With `default-features = false` this crate builds without the server and its engine.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod client;
mod plumbing {
    pub mod recent;
}
