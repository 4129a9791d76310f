//! Who is calling.

use std::sync::Arc;

/// Without credentials, every caller has the empty name.
#[derive(Clone, Debug, Default)]
pub struct Caller(Arc<str>);

impl Caller {
    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }
}
