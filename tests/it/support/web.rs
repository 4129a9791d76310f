//! An HTTP server on loopback that a closure answers, and that remembers its requests.

use std::sync::Arc;

use axum::{Router, extract::Request, http::HeaderMap, response::Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::Files;

#[derive(Clone, Debug)]
pub struct Seen {
    /// As in `GET /pets?limit=1`.
    pub line: String,
    pub headers: HeaderMap,
    pub body: String,
}

pub struct FakeWeb {
    pub origin: String,
    pub seen: Arc<Mutex<Vec<Seen>>>,
    _server: AbortOnDropHandle<()>,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// A parameter of the query or of a form, or nothing.
    pub fn field(&self, name: &str) -> String {
        let pairs = self.line.split_once('?').map_or(&*self.body, |(_, query)| query);
        let mut pairs = url::form_urlencoded::parse(pairs.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned()).unwrap_or_default()
    }

    /// The method and the path.
    pub fn route(&self) -> &str {
        self.line.split('?').next().unwrap()
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.header("host"))
    }
}

impl FakeWeb {
    pub async fn start(answer: impl Fn(&Seen) -> Response + Clone + Send + Sync + 'static) -> Self {
        Self::start_async(move |seen| std::future::ready(answer(&seen))).await
    }

    pub async fn start_async<F: Future<Output = Response> + Send + 'static>(
        answer: impl Fn(Seen) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let (listener, seen) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<Seen>>>::default());
        let (origin, record) = (format!("http://{}", listener.local_addr().unwrap()), seen.clone());
        let app = Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = String::from_utf8_lossy(&axum::body::to_bytes(body, usize::MAX).await.unwrap()).into();
            let seen = Seen { line: format!("{} {}", head.method, head.uri), headers: head.headers, body };
            record.lock().push(seen.clone());
            answer(seen).await
        });
        Self {
            origin,
            seen,
            _server: AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, app).await.unwrap() })),
        }
    }

    pub fn last(&self) -> Seen {
        self.seen.lock().last().unwrap().clone()
    }

    pub fn count(&self, start: &str) -> usize {
        self.seen.lock().iter().filter(|seen| seen.line.starts_with(start)).count()
    }
}

pub fn json_response(status: u16, body: impl ToString) -> Response {
    Response::builder().status(status).header("content-type", "application/json").body(body.to_string().into()).unwrap()
}

pub fn response(status: u16, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> Response {
    let builder = headers.iter().fold(Response::builder(), |builder, (name, value)| builder.header(*name, *value));
    builder.status(status).body(body.into().into()).unwrap()
}

/// The entry for an API with this description.
pub fn api_entry(files: &Files, api: &FakeWeb, mut description: Value) -> Value {
    description["openapi"] = "3.1.0".into();
    json!({ "openapi": files.write("api.json", description.to_string()), "url": api.origin })
}

pub fn http_client() -> reqwest::Client {
    #[allow(deprecated, reason = "tests need no post-quantum key exchange")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    reqwest::Client::builder().no_proxy().build().unwrap()
}
