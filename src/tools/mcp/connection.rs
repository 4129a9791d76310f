//! One connection to an MCP server, on either transport.

use std::sync::Weak;

use anyhow::{anyhow, ensure};
use rmcp::{
    ClientHandler, RoleClient,
    model::{ClientConfig, Implementation, PaginatedRequestParams, ProtocolVersion, SubscriptionFilter, Tool},
    service::{
        ClientInitializeError, ClientLifecycleMode, NotificationContext, RunningService,
        serve_client_with_lifecycle_and_ct,
    },
    transport::{
        DynamicTransportError, StreamableHttpClientTransport,
        async_rw::AsyncRwTransport,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use tokio::process::Command;
use tracing::warn;

use super::{Lifetime, Spec, peer::Peer, process::Process, well_formed};
use crate::{
    http_client,
    limits::{Limit, MIB},
};

const MESSAGE_BYTES: usize = 64 * MIB;
const MOST_PAGES: usize = 10_000;
/// Of all pages together.
const LIST_BYTES: usize = 64 * MIB;
const CONCURRENT_POSTS: usize = 64;

pub struct Connection {
    pub service: RunningService<RoleClient, Listener>,
    _process: Option<Process>,
}

impl Connection {
    pub(super) async fn open(spec: &Spec, lifetime: &Lifetime, peer: Weak<Peer>) -> anyhow::Result<Self> {
        // The handshake goes first, since some servers that want it hang or exit on anything else.
        let refused = match Self::attempt(spec, lifetime, Listener(peer.clone()), ClientLifecycleMode::Initialize).await
        {
            Err(error) if error.downcast_ref().is_some_and(is_refusal) => error,
            opened => return opened,
        };
        let discover = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
        let connection = Self::attempt(spec, lifetime, Listener(peer.clone()), discover).await.map_err(|_| refused)?;
        tokio::spawn(subscribe(connection.service.peer().clone(), Listener(peer)));
        Ok(connection)
    }

    async fn attempt(
        spec: &Spec,
        lifetime: &Lifetime,
        listener: Listener,
        lifecycle: ClientLifecycleMode,
    ) -> anyhow::Result<Self> {
        let stopping = lifetime.stopping.child_token();
        match spec {
            Spec::Stdio { command, args, env, cwd, listed_in } => {
                let mut command = Command::new(command);
                cwd.iter().fold(command.args(args), |command, folder| command.current_dir(folder));
                let (process, output, input) = Process::spawn(command, env, listed_in, lifetime)?;
                let transport =
                    AsyncRwTransport::new_client(well_formed(output), input).with_max_line_length(MESSAGE_BYTES);
                match serve_client_with_lifecycle_and_ct(listener, transport, lifecycle, stopping).await {
                    Ok(service) => Ok(Self { service, _process: Some(process) }),
                    Err(error @ ClientInitializeError::JsonRpcError(_)) => Err(error.into()),
                    Err(error) => Err(anyhow!("{error}; its standard error ends {:?}", process.last_words().await)),
                }
            }
            Spec::Http { url, headers } => {
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                    .custom_headers(headers.clone())
                    .max_concurrent_requests(CONCURRENT_POSTS)
                    .max_json_response_size(MESSAGE_BYTES)
                    .max_sse_event_size(MESSAGE_BYTES)
                    .reinit_on_expired_session(true);
                // A redirect could take the headers, which hold credentials, elsewhere.
                let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
                let client = client.tls_backend_preconfigured(http_client::tls(url)?).build()?;
                let transport = StreamableHttpClientTransport::with_client(client, config);
                Ok(Self {
                    service: serve_client_with_lifecycle_and_ct(listener, transport, lifecycle, stopping).await?,
                    _process: None,
                })
            }
        }
    }

    pub async fn list_tools(&self) -> anyhow::Result<Vec<Tool>> {
        let (mut tools, mut cursor, mut bytes) = (Vec::new(), None, 0);
        if self.service.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Ok(tools);
        }
        for _ in 0..MOST_PAGES {
            let page = self.service.list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor))).await?;
            bytes += serde_json::to_vec(&page.tools)?.len();
            ensure!(bytes <= LIST_BYTES, "its tools are larger than {}", Limit::Bytes("tool list", LIST_BYTES));
            tools.extend(page.tools);
            cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
            if cursor.is_none() {
                return Ok(tools);
            }
        }
        Err(anyhow!("its list of tools passes {}", Limit::Count("page", MOST_PAGES)))
    }
}

/// Why an HTTP server refused one request, if the session can go on. Servers that have lost it say 400 or 404.
pub fn refusal_of_one_request(error: &DynamicTransportError) -> Option<String> {
    match error.error.downcast_ref::<StreamableHttpError<reqwest::Error>>()? {
        StreamableHttpError::HttpStatus(refusal) if !matches!(refusal.status, 400 | 404) => Some(refusal.to_string()),
        StreamableHttpError::AuthRequired(_) => Some("HTTP 401".into()),
        StreamableHttpError::InsufficientScope(_) => Some("HTTP 403".into()),
        error @ StreamableHttpError::ResponseBodyTooLarge { .. } => Some(error.to_string()),
        _ => None,
    }
}

/// Over HTTP, a server's refusal of the handshake can come as a status.
fn is_refusal(error: &ClientInitializeError) -> bool {
    matches!(error, ClientInitializeError::JsonRpcError(_) | ClientInitializeError::TransportError { .. })
}

/// Servers without a handshake announce changes only to a subscriber.
async fn subscribe(server: rmcp::Peer<RoleClient>, listener: Listener) {
    let mut changes = SubscriptionFilter::default();
    changes.tools_list_changed = Some(true);
    match server.listen(changes).await {
        Ok(mut subscription) => {
            while let Ok(Some(_)) = subscription.next().await {
                listener.tools_changed().await;
            }
        }
        Err(error) => warn!("an MCP server will not announce changes to its tools: {error}"),
    }
}

pub struct Listener(Weak<Peer>);

impl Listener {
    async fn tools_changed(&self) {
        if let Some(peer) = self.0.upgrade() {
            peer.tools_changed().await;
        }
    }
}

impl ClientHandler for Listener {
    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.tools_changed().await;
    }

    fn get_info(&self) -> ClientConfig {
        let mut config = ClientConfig::default();
        config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        config.client_info = Implementation::new("cellhost", env!("CARGO_PKG_VERSION"));
        config
    }
}
