//! MCP over streamable HTTP. Each caller has a table of sessions of its own, so no id can reach another's.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use cellhost_frames::Limit;
use cellhost_sandbox::Charge;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Method, Request, Response, StatusCode, body::Incoming, header};
use parking_lot::Mutex;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::json;
use tonic::body::Body;

use super::{
    handler::{FrontOptions, Handler, McpClientSession, RequestMeta},
    http_routing,
    http_sessions::{ClientKey, HttpSessions},
};
use crate::{
    admission::{Caller, Refusal, check_optional_id},
    host::Host,
    ledger::SessionKey,
    plumbing::{heavy, json, loose_json::mend},
    telemetry::Parent,
    upstreams::Credentials,
};

const SESSION_ID: &str = "mcp-session-id";
const CREDENTIAL_PREFIX: &str = "x-cellhost-credential-";
/// With it, a client without a handshake names its session, and its model need not.
const SESSION_NAME: &str = "x-cellhost-session";

pub struct HttpOptions {
    pub front: FrontOptions,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
    pub idle: Duration,
    pub sessions_per_caller: usize,
}

pub struct HttpFront {
    host: Arc<Host>,
    options: HttpOptions,
    config: StreamableHttpServerConfig,
    by_caller: Mutex<HashMap<String, HttpSessions>>,
}

/// What became of a request's attempt to open a session.
type Opening = Option<Result<Weak<McpClientSession>, Refusal>>;

pub fn plain_response(status: StatusCode, message: impl ToString) -> Response<Body> {
    let error = json!({ "jsonrpc": "2.0", "id": null, "error": { "code": -32000, "message": message.to_string() } });
    let mut response = Response::new(Body::new(error.to_string()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    response
}

impl HttpFront {
    pub fn new(host: Arc<Host>, options: HttpOptions) -> Result<Arc<Self>, Refusal> {
        options.front.check()?;
        let config = StreamableHttpServerConfig::default()
            .with_allowed_hosts(options.hosts.clone())
            .with_allowed_origins(options.origins.clone())
            .enforce_origin_validation()
            .with_max_request_body_bytes(usize::MAX)
            .with_cancellation_token(host.closing.child_token());
        let front = Arc::new(Self { host, options, config, by_caller: Mutex::default() });
        tokio::spawn(end_idle(Arc::downgrade(&front), front.options.idle));
        Ok(front)
    }

    pub async fn serve(self: &Arc<Self>, caller: Caller, request: Request<Incoming>) -> Response<Body> {
        self.route(caller, request).await.unwrap_or_else(|refusal| {
            let status = match &refusal {
                Refusal::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
                Refusal::Exhausted(_) | Refusal::Starved(_) => StatusCode::TOO_MANY_REQUESTS,
                Refusal::Draining => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::BAD_REQUEST,
            };
            if let Refusal::TooLarge { limit, .. } | Refusal::Exhausted(limit) = &refusal {
                crate::telemetry::count_limit(*limit);
            }
            plain_response(status, refusal)
        })
    }

    async fn route(self: &Arc<Self>, caller: Caller, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = request.into_parts();
        let (body, charge) = self.read(&caller, body).await?;
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let credentials = credentials_in(&head.headers)?;
        let parent = Parent::from_headers(|name| {
            head.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect()
        });
        let is_stateless = text("mcp-protocol-version") >= Some(rmcp::model::ProtocolVersion::V_2026_07_28.as_str());
        let name = text(SESSION_NAME).unwrap_or_default().to_owned();
        check_optional_id("X-Cellhost-Session", &name)?;
        let mut meta = RequestMeta { credentials, parent, ..RequestMeta::default() };
        let key = match (is_stateless, text(SESSION_ID)) {
            (false, id) => id.map(|id| ClientKey::Id(id.into())),
            (true, _) if !name.is_empty() => Some(ClientKey::Named(meta.credentials.digest(), name)),
            (true, _) => {
                let credentials = meta.credentials.digest();
                let issuer_of = |id: &str| self.with_sessions(&caller, |sessions| sessions.issuer_of(credentials, id));
                Some(heavy::run(body.len(), || http_routing::key_of(&body, &mut meta, issuer_of)))
            }
        };
        meta.named_session = key.as_ref().and_then(|key| self.named_session(&caller, key));
        head.extensions.insert(meta);
        loop {
            let request = Request::from_parts(head.clone(), Full::new(body.clone()));
            let refusal = match heavy::drive(charge.get(), self.handle(&caller, key.clone(), request)).await {
                Err(
                    refusal @ Refusal::Exhausted(
                        Limit::McpSessions(_) | Limit::CallerSessions(_) | Limit::HostSessions(_),
                    ),
                ) => refusal,
                handled => return handled,
            };
            self.with_sessions(&caller, HttpSessions::end_longest_idle).ok_or(refusal)?.await;
        }
    }

    /// Where a session's store is kept in the ledger.
    fn named_session(&self, caller: &Caller, key: &ClientKey) -> Option<Arc<SessionKey>> {
        let owner = self.host.ledger.owner(caller);
        Some(match key {
            ClientKey::Named(_, name) if name.is_empty() => return None,
            ClientKey::Named(credentials, name) => {
                SessionKey::of_mcp_client(owner, &format!("named/{}/{name}", hex::encode(credentials)))
            }
            ClientKey::Id(id) => SessionKey::of_mcp_client(owner.in_any_folder(), &format!("id/{id}")),
            ClientKey::Handle(_, id) => SessionKey::of_mcp_client(owner.in_any_folder(), &format!("handle/{id}")),
        })
    }

    /// rmcp asks for a session only once the request has passed its checks, such as those of Host and Origin.
    async fn handle(
        self: &Arc<Self>,
        caller: &Caller,
        key: Option<ClientKey>,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Body>, Refusal> {
        let (manager, listener) = self.with_sessions(caller, |sessions| {
            key.as_ref().map(|key| sessions.touch(key));
            let listened = key.as_ref().filter(|_| request.method() == Method::GET);
            (sessions.manager.clone(), listened.and_then(|key| sessions.listen(key)))
        });
        let opening = Arc::new(Mutex::new(Opening::None));
        let handler = {
            let (front, caller, opening) = (self.clone(), caller.clone(), opening.clone());
            move || {
                let session = front.find_or_open(&caller, key.as_ref());
                *opening.lock() = Some(session.as_ref().map(Arc::downgrade).map_err(Clone::clone));
                session.map(Handler).map_err(std::io::Error::other)
            }
        };
        let is_deletion = request.method() == Method::DELETE;
        let store = request.extensions().get::<RequestMeta>().and_then(|meta| meta.named_session.clone());
        let mut response = StreamableHttpService::new(handler, manager, self.config.clone()).handle(request).await;
        let new_id = response.headers().get(SESSION_ID).and_then(|id| id.to_str().ok());
        match (opening.lock().take(), new_id) {
            (Some(Err(refusal)), _) if response.status().is_server_error() => return Err(refusal),
            (Some(Ok(session)), Some(id)) => {
                self.with_sessions(caller, |sessions| sessions.set_key(ClientKey::Id(id.into()), session));
            }
            _ => {}
        }
        // The official Python client takes rmcp's 202 for a failure.
        if is_deletion && response.status() == StatusCode::ACCEPTED {
            *response.status_mut() = StatusCode::OK;
            if let Some(store) = store {
                // If this fails, the store expires in time.
                _ = self.host.ledger.delete_session(&store).await;
            }
        }
        let hold_listener = move |frame| {
            let _held = &listener;
            frame
        };
        Ok(response.map(|body| Body::new(body.map_frame(hold_listener))))
    }

    /// The charge covers the trees that the message is about to become.
    async fn read(&self, caller: &Caller, mut body: Incoming) -> Result<(Bytes, Charge), Refusal> {
        let (most, charge, mut bytes) = (self.host.limits.session.message_bytes, caller.memory().charge(0), Vec::new());
        while let Some(frame) = body.frame().await {
            bytes.extend_from_slice(
                &frame.map_err(|_| Refusal::invalid("the request", "broke off"))?.into_data().unwrap_or_default(),
            );
            if bytes.len() > most {
                return Err(Refusal::TooLarge { field: "the request".into(), limit: Limit::MessageSize(most) });
            }
            self.host.charge_in_transit(caller, &charge, bytes.len())?;
        }
        heavy::run(bytes.len(), || {
            let text = String::from_utf8_lossy(&bytes);
            let trees = 3 * json::tree_bytes(&text);
            if trees > 4 * most {
                return Err(Refusal::TooLarge { field: "the parsed request".into(), limit: Limit::MessageSize(most) });
            }
            Ok((mend(&text).into_owned().into(), self.host.reserve(caller, trees)?))
        })
    }

    fn with_sessions<T>(&self, caller: &Caller, access: impl FnOnce(&mut HttpSessions) -> T) -> T {
        let mut by_caller = self.by_caller.lock();
        access(by_caller.entry(caller.name().into()).or_insert_with(|| HttpSessions::new(self.options.idle)))
    }

    fn find_or_open(&self, caller: &Caller, key: Option<&ClientKey>) -> Result<Arc<McpClientSession>, Refusal> {
        self.with_sessions(caller, |sessions| {
            match (key.and_then(|key| sessions.touch(key)), key) {
                (Some(session), _) => return Ok(session),
                (None, Some(ClientKey::Id(_))) => return Err(Refusal::Unknown("Mcp-Session-Id")),
                (None, _) => {}
            }
            if sessions.count() >= self.options.sessions_per_caller {
                return Err(Refusal::Exhausted(Limit::McpSessions(self.options.sessions_per_caller)));
            }
            let slot = self.host.admit_session(caller)?;
            let session = McpClientSession::open(self.host.clone(), caller.clone(), self.options.front, slot);
            sessions.add(&session);
            if let Some(key) = key {
                sessions.set_key(key.clone(), Arc::downgrade(&session));
            }
            Ok(session)
        })
    }
}

fn credentials_in(headers: &HeaderMap) -> Result<Credentials, Refusal> {
    let given =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix(CREDENTIAL_PREFIX)?, value)));
    Credentials::new(given.map(|(name, value)| (name.into(), String::from_utf8_lossy(value.as_bytes()).into())))
}

async fn end_idle(front: Weak<HttpFront>, idle: Duration) {
    loop {
        tokio::time::sleep(idle / 4).await;
        let Some(front) = front.upgrade() else { return };
        front.by_caller.lock().retain(|_, sessions| sessions.expire(idle));
    }
}
