//! Reads an API's description, once for all callers.

use std::{
    collections::{BTreeSet, HashMap},
    io::Read,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail, ensure};
use cellhost_catalog::{Definition, PoolUses, Route, Tool, ToolKind};
use cellhost_frames::{Limit, MIB, Schemas};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tracing::{info, warn};
use url::Url;

use super::{
    document::Document,
    operation::{Operation, Reader, server_in},
    schemas::Converter,
    security::read_scheme,
    slots::Slots,
};
use crate::{
    admission::MAX_ID_BYTES,
    plumbing::{
        clock::FOREVER,
        heavy,
        http_client::{BodyError, read_small_body},
        text_file,
    },
    upstreams::{
        call_timer::CallTimer,
        config::{Access, ApiSpec, Kind, Spec, UpstreamsConfig},
        credentials::Credentials,
        oauth::Site,
        upstream::Unavailable,
        web::Web,
    },
};

const DESCRIPTION_BYTES: usize = 128 * MIB;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const METHODS: [&str; 8] = ["get", "put", "post", "delete", "options", "head", "patch", "trace"];

pub struct Api {
    /// Only the origin of its URL gets the entry's headers.
    pub site: Site,
    pub tools: Arc<[Definition]>,
    pub operations: HashMap<String, Operation>,
}

/// A failure comes with its time.
type Attempt = Result<Arc<Api>, (Instant, Unavailable)>;

pub struct SharedApi {
    name: String,
    spec: Arc<Spec>,
    patience: Duration,
    loaded: Mutex<Option<Attempt>>,
    pub slots: Slots,
}

impl SharedApi {
    /// `None` if it is no API.
    pub fn new(name: &str, spec: &Arc<Spec>, config: &UpstreamsConfig) -> Option<Arc<Self>> {
        matches!(spec.kind, Kind::Api(..)).then_some(())?;
        let patience = config.start_time(spec);
        let loaded = Mutex::default();
        Some(Arc::new(Self { name: name.into(), spec: spec.clone(), patience, loaded, slots: Slots::new() }))
    }

    pub async fn get(self: Arc<Self>) -> Result<Arc<Api>, Unavailable> {
        let mut loaded = self.loaded.lock().await;
        let known = loaded.take().filter(|known| known.as_ref().err().is_none_or(|(at, _)| at.elapsed() < RETRY_AFTER));
        let result = match known {
            Some(known) => known,
            None => self.load().await.map(Arc::new).map_err(|error| {
                warn!(server = self.name, "cannot load an API's description: {error:#}");
                (Instant::now(), Unavailable::because(format!("{error:#}")))
            }),
        };
        loaded.insert(result).clone().map_err(|(_, failure)| failure)
    }

    pub fn is_loading(&self) -> bool {
        self.loaded.try_lock().is_err()
    }

    async fn load(&self) -> anyhow::Result<Api> {
        let Kind::Api(api, access) = &self.spec.kind else { bail!("it is no API") };
        let fetched = tokio::time::timeout(self.patience, fetch(api, access)).await;
        let bytes = fetched.map_err(|_| anyhow!("it did not arrive within {}", Limit::McpStart(self.patience)))??;
        let (name, spec) = (self.name.clone(), self.spec.clone());
        let api = heavy::queued(move || read(&name, &as_json(bytes)?, &spec)).await??;
        info!(server = self.name, operations = api.tools.len(), "loaded an API's description");
        Ok(api)
    }
}

async fn fetch(ApiSpec { description, url }: &ApiSpec, access: &Access) -> anyhow::Result<Vec<u8>> {
    if description.scheme() == "file" {
        let (path, mut bytes) = (description.to_file_path().unwrap_or_default(), Vec::new());
        let mut read = || std::fs::File::open(&path)?.take(DESCRIPTION_BYTES as u64 + 1).read_to_end(&mut bytes);
        tokio::task::block_in_place(&mut read).with_context(|| format!("reading {}", path.display()))?;
        return Ok(bytes);
    }
    // The description is shared, so no caller's credentials may fetch it.
    let filled = access.templates.fill(&Credentials::default()).ok().filter(|_| url.is_some()).unwrap_or_default();
    let web = Web::new(url.as_ref().unwrap_or(description), filled, None);
    let sent = web.send(&Method::GET, description, &CallTimer::new(FOREVER), |request| request).await;
    let response = sent.map_err(|error| anyhow!(Unavailable::from(error).cause))?.response;
    ensure!(response.status().is_success(), "its URL answered HTTP {}", response.status());
    read_small_body(response, DESCRIPTION_BYTES).await.map_err(|error| match error {
        BodyError::TooLarge(()) => anyhow!("it is larger than {}", Limit::ApiDescription(DESCRIPTION_BYTES)),
        BodyError::Broken(cause) => anyhow!(cause),
    })
}

fn as_json(bytes: Vec<u8>) -> anyhow::Result<String> {
    let text = text_file::decode(bytes, Limit::ApiDescription, DESCRIPTION_BYTES)?;
    if text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')) {
        return crate::plumbing::json::check(&text).context("it is not JSON").map(|()| text);
    }
    let budget = serde_saphyr::budget! { max_events: DESCRIPTION_BYTES, max_nodes: DESCRIPTION_BYTES / 8, max_total_scalar_bytes: DESCRIPTION_BYTES, max_depth: 120, enforce_alias_anchor_ratio: false };
    // In YAML 1.2 a property named `on` or `no` is a string.
    let options = serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    Ok(serde_saphyr::from_str_with_options::<Value>(&text, options).context("it is neither JSON nor YAML")?.to_string())
}

fn read(name: &str, text: &str, spec: &Spec) -> anyhow::Result<Api> {
    let Kind::Api(ApiSpec { description: place, url }, access) = &spec.kind else { bail!("it is no API") };
    let document = Document::new(text);
    let is_swagger = document.text_at("#/swagger").is_some();
    ensure!(
        is_swagger || document.text_at("#/openapi").is_some(),
        "it has neither \"openapi\" nor \"swagger\" at its top"
    );
    let first = first_server(&document, is_swagger, place);
    let server = url.clone().or(first.clone()).context("it names no server; give the entry a url")?;
    let is_moved = first.as_ref().is_some_and(|first| first.origin() != server.origin());
    let (reader, mut converter) = (
        Reader {
            document: &document,
            is_swagger,
            server: &server,
            replaced: first.as_ref(),
            templates: &access.templates,
        },
        Converter::new(&document),
    );
    let (mut tools, mut operations) = (Vec::new(), HashMap::new());
    let (usual_security, mut securities) = (document.at("#/security"), Vec::new());
    for (path, item) in document
        .members(document.text_at("#/paths").unwrap_or("{}"))
        .0
        .iter()
        .filter(|(path, _)| !path.starts_with("x-"))
    {
        let item = serde_json::from_str(item.get())
            .map_err(|error| error.to_string())
            .and_then(|item| document.resolve(&item));
        let Ok(item) = item.inspect_err(|problem| warn!(server = name, "leaving out the path {path:?}: {problem}"))
        else {
            continue;
        };
        for (verb, described) in METHODS.into_iter().filter_map(|verb| Some((verb, item.get(verb)?))) {
            let method = Method::from_bytes(verb.to_uppercase().as_bytes())?;
            let read = document.resolve(described).and_then(|described| reader.read(method, path, &item, &described));
            let Ok((operation, signature)) =
                read.inspect_err(|problem| warn!(server = name, "leaving out {verb} {path:?}: {problem}"))
            else {
                continue;
            };
            // The operator has pointed the API elsewhere, so no call may go to the description's own hosts.
            if operation.server.origin() != server.origin() && is_moved {
                let origin = operation.server.origin().ascii_serialization();
                warn!(server = name, "leaving out {verb} {path:?}: it goes to {origin:?}, and not to the entry's url");
                continue;
            }
            let tool = Tool {
                name: name_of(verb, path, described, &operations),
                namespace: Some(name.into()),
                kind: ToolKind::Function,
                route: Route::Upstream,
            };
            let ((input, input_uses), (output, output_uses)) =
                (converter.convert(signature.input), converter.convert(signature.output));
            if spec.guard.admits(&tool.name) {
                securities.push(described.get("security").unwrap_or(&usual_security).clone());
            }
            operations.insert(tool.name.clone(), operation);
            let schemas = Schemas { input, output, marks: signature.marks, is_operation: true, ..Schemas::default() };
            tools.push((Definition::new(tool, signature.description, schemas), input_uses, output_uses));
        }
    }
    if tools.is_empty() {
        warn!(server = name, "an API's description has no operation that can be used");
    }
    let origins =
        operations.values().map(|operation| operation.server.origin()).filter(|origin| *origin != server.origin());
    for origin in origins.map(|origin| origin.ascii_serialization()).collect::<BTreeSet<_>>() {
        warn!(server = name, "some operations go to {origin:?}, which the entry's url, headers and login do not reach");
    }
    let pool: Arc<[_]> = converter.into_pool().into();
    let tools = tools.into_iter().map(|(tool, input, output)| Definition {
        pooled: Some(Arc::new(PoolUses { pool: pool.clone(), input, output })),
        ..tool
    });
    let is_service = access.oauth.as_ref().is_some_and(|oauth| oauth.is_service);
    let site = Site::of_api(&server, access.oauth.clone(), read_scheme(&reader, &securities, is_service));
    Ok(Api { tools: tools.collect(), site, operations })
}

fn first_server(document: &Document<'_>, is_swagger: bool, place: &Url) -> Option<Url> {
    let text = |reference| document.at(reference).as_str().map(String::from);
    let servers = if is_swagger {
        let schemes = document.at("#/schemes");
        let scheme = if schemes.as_array().is_some_and(|all| *all == ["http"]) { "http" } else { "https" };
        let origin = text("#/host").map(|host| format!("{scheme}://{host}")).unwrap_or_default();
        json!([{ "url": origin + &text("#/basePath").unwrap_or_else(|| "/".into()) }])
    } else {
        Some(document.at("#/servers"))
            .filter(|servers| servers[0].is_object())
            .unwrap_or_else(|| json!([{ "url": "/" }]))
    };
    server_in(&servers, Some(place))
}

/// The `operationId`, or a name such as `get_pets_id` for an operation that has none or shares it.
fn name_of(verb: &str, path: &str, described: &Value, taken: &HashMap<String, Operation>) -> String {
    let given = described["operationId"]
        .as_str()
        .filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && !taken.contains_key(*id));
    given.map(String::from).unwrap_or_else(|| {
        let words =
            [verb].into_iter().chain(path.split(|c: char| !c.is_alphanumeric())).filter(|word| !word.is_empty());
        let mut name = words.collect::<Vec<_>>().join("_");
        name.truncate(name.floor_char_boundary(MAX_ID_BYTES - 16));
        (1..)
            .map(|count| if count == 1 { name.clone() } else { format!("{name}_{count}") })
            .find(|name| !taken.contains_key(name))
            .unwrap_or_default()
    })
}
