//! An HTTP server on loopback that a closure answers, and that remembers its requests.

use std::sync::Arc;

use axum::{Router, extract::Request, http::HeaderMap, response::Response};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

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
}

impl FakeWeb {
    pub async fn start(answer: impl Fn(&Seen) -> Response + Clone + Send + Sync + 'static) -> Self {
        let (listener, seen) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<Seen>>>::default());
        let (origin, record) = (format!("http://{}", listener.local_addr().unwrap()), seen.clone());
        let app = Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = String::from_utf8_lossy(&axum::body::to_bytes(body, usize::MAX).await.unwrap()).into();
            let seen = Seen { line: format!("{} {}", head.method, head.uri), headers: head.headers, body };
            record.lock().push(seen.clone());
            answer(&seen)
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

pub fn http_client() -> reqwest::Client {
    #[allow(deprecated, reason = "tests need no post-quantum key exchange")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    reqwest::Client::builder().no_proxy().build().unwrap()
}
