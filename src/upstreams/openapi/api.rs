//! An API as one caller with one set of credentials sees it.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use cellhost_frames::{CallError, CallResult, Delivery, Limit, MIB};
use cellhost_sandbox::Allowance;
use futures_util::future::BoxFuture;
use hyper::{StatusCode, header::LOCATION};
use reqwest::Response;
use tokio::sync::{Mutex, watch};

use super::{
    answer::Answer,
    content,
    load::{Api, SharedApi},
    next_page,
    parameter::Parameter,
    request::Request,
    slots::CallersSlots,
};
use crate::{
    plumbing::{
        heavy,
        http_client::{BodyError, media_type, read_body},
    },
    upstreams::{
        call_timer::CallTimer,
        config::UpstreamsConfig,
        connections::{Connections, Pooled},
        oauth::Login,
        upstream::{Listed, Unavailable, Upstream, UpstreamCall},
        view::View,
        web::{TRACE_HEADER, Web, WebError, WebReply, charge_for_answer, location_near},
    },
};

const ANSWER_BYTES: usize = 32 * MIB;
const MOST_RETRIES: usize = 5;

pub struct ApiUpstream {
    shared: Arc<SharedApi>,
    view: View,
    config: Arc<UpstreamsConfig>,
    connections: Arc<Connections>,
    listed: watch::Sender<Arc<Listed>>,
    api: OnceLock<Arc<Api>>,
    /// It outlasts connections, so that they share a token.
    login: OnceLock<Arc<Login>>,
    web: Mutex<Option<Pooled<Web>>>,
    slots: CallersSlots,
    this: Weak<Self>,
}

impl ApiUpstream {
    pub(in crate::upstreams) fn new(
        shared: Arc<SharedApi>,
        view: View,
        config: Arc<UpstreamsConfig>,
        connections: Arc<Connections>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            listed: watch::Sender::new(Arc::new(Listed::starting(&view.server))),
            slots: shared.slots.of(&view.caller),
            shared,
            view,
            config,
            connections,
            api: OnceLock::new(),
            login: OnceLock::new(),
            web: Mutex::default(),
            this: this.clone(),
        })
    }

    async fn api(&self) -> Result<&Api, Unavailable> {
        if let Some(api) = self.api.get() {
            return Ok(api);
        }
        // The loading has its own task, so that it goes on if this request ends.
        match tokio::spawn(self.shared.clone().get()).await.unwrap_or_else(|error| Err(Unavailable::because(error))) {
            Ok(api) => Ok(self.api.get_or_init(|| {
                self.view.narrow(api.tools.clone(), String::new()).publish(&self.listed);
                api
            })),
            Err(failure) => {
                Listed::default().after_failure(self.name(), &failure).publish(&self.listed);
                Err(failure)
            }
        }
    }

    async fn web(&self, api: &Api) -> Result<Arc<Web>, Unavailable> {
        let asked = Instant::now();
        let mut known = self.web.lock().await;
        if let Some((pooled, web)) = known.as_ref().and_then(|pooled| Some((pooled, pooled.get()?))) {
            pooled.note_call(false);
            return Ok(web);
        }
        let View { server, caller, .. } = &self.view;
        let login = self.login.get_or_init(|| Login::new(server, api.site.clone(), &self.config.login_folder, caller));
        let web = Arc::new(Web::new(&api.site.url, self.view.filled()?, Some(login.clone())));
        *known = Some(self.connections.reserve(&self.view, asked).await?.fill(&web));
        Ok(web)
    }

    async fn send(&self, call: UpstreamCall<'_>) -> Result<CallResult, CallError> {
        let api = self.api().await.map_err(|failure| self.not_sent(&failure))?;
        let operation = api
            .operations
            .get(call.tool)
            .ok_or_else(|| CallError::not_sent("the API has no such operation any more"))?;
        let mut request = Request::of(operation, call.input).map_err(CallError::not_sent)?;
        if let Some(span) = call.span.header() {
            request.add_header(TRACE_HEADER, &span);
        }
        if operation.parameters.iter().any(Parameter::is_idempotency_key) {
            request.add_header("idempotency-key", &call.invocation.to_string());
        }
        let (answer, body) = self.fetch(api, &request, call.payer).await?;
        if is_done_elsewhere(&request, &answer) {
            return Ok(self.result_of_write(api, &request, &answer, call.payer).await);
        }
        if !answer.has_succeeded() {
            return Err(answer.error(self.name(), &request.method, &body));
        }
        let mut head = answer.head();
        next_page::describe(&mut head, operation, call.input, &request.url, &answer);
        Ok(CallResult::Http(body, Box::new(head)))
    }

    /// The write has succeeded, whatever becomes of the GET for its result.
    async fn result_of_write(&self, api: &Api, write: &Request, done: &Answer, payer: &Allowance) -> CallResult {
        let fetched = match location_near(&done.url, &done.headers, &api.site.url) {
            Some(url) => self.fetch(api, &write.for_result_at(url), payer).await.ok(),
            None => None,
        };
        match fetched {
            Some((mut answer, body)) if answer.has_succeeded() => {
                answer.headers.extend(done.headers.get(LOCATION).map(|location| (LOCATION, location.clone())));
                CallResult::Http(body, Box::new(answer.head()))
            }
            fetched => {
                let cause =
                    fetched.map(|(answer, _)| format!(" (HTTP {})", answer.status.as_u16())).unwrap_or_default();
                let mut head = done.head();
                let place = done.location().map(|location| format!(" at {location}")).unwrap_or_default();
                head.remark = Some(format!(
                    "has succeeded (HTTP 303), so do not repeat it. Its result{place} could not be read{cause}, and is null."
                ));
                CallResult::Http("null".into(), Box::new(head))
            }
        }
    }

    /// Returns the answer and its body as JSON. The deadline begins when the request leaves the host.
    async fn fetch(&self, api: &Api, request: &Request, payer: &Allowance) -> Result<(Answer, String), CallError> {
        let (server, time) = (self.name(), self.config.call_time(&self.view.spec));
        let mut timer = CallTimer::new(time);
        let limit = Limit::McpCall(time);
        let mut retries_left = if request.method.is_safe() { MOST_RETRIES } else { 0 };
        loop {
            let slots = self.slots.take().await;
            let web = self.web(api).await.map_err(|failure| self.not_sent(&failure))?;
            let (answer, response) = tokio::select! {
                biased;
                begun = self.begin(&web, request, &timer) => begun?,
                () = timer.run_out() => {
                    return Err(unknown(format!("the call was cancelled: {server} did not answer within {limit}")));
                }
            };
            if is_done_elsewhere(request, &answer) {
                return Ok((answer, "null".into()));
            }
            if let Some(pause) = answer.retry_after().filter(|pause| retries_left > 0 && *pause < timer.time_left()) {
                drop((response, slots));
                tokio::time::sleep(pause).await;
                timer = CallTimer::new(timer.time_left());
                retries_left -= 1;
                continue;
            }
            let body = tokio::select! {
                biased;
                body = read_content(response, &answer, payer) => body,
                () = timer.run_out() => Err(format!("its body did not arrive within {limit}")),
            };
            return match body {
                Ok(body) => Ok((answer, body)),
                Err(problem) => Err(answer.unread_error(server, &request.method, &problem)),
            };
        }
    }

    /// Sends a request, and waits for the head of its answer.
    async fn begin(&self, web: &Web, request: &Request, timer: &CallTimer) -> Result<(Answer, Response), CallError> {
        let sent = web.send(&request.method, &request.url, timer, |builder| {
            let builder = builder.headers(request.headers.clone());
            match &request.payload {
                Some(payload) => payload.attach(builder),
                None => builder,
            }
        });
        let WebReply { mut response, secrets, advice } = sent.await.map_err(|error| match error {
            WebError::NotSent(failure) => self.not_sent(&failure),
            WebError::Broken(cause) => unknown(format!("the call to {} failed: {cause}", self.name())),
        })?;
        let headers = std::mem::take(response.headers_mut());
        Ok((Answer { status: response.status(), headers, url: response.url().clone(), secrets, advice }, response))
    }

    fn not_sent(&self, failure: &Unavailable) -> CallError {
        let server = self.name();
        if failure.advice.as_ref() != Some(&failure.cause) {
            tracing::warn!(server, "cannot reach an API: {}", failure.cause);
        }
        CallError::not_sent(format_args!("{server} is not available: {}", failure.for_callers()))
    }
}

/// A 303 says that a write has been carried out, and where its result is.
fn is_done_elsewhere(request: &Request, answer: &Answer) -> bool {
    answer.status == StatusCode::SEE_OTHER && !request.method.is_safe()
}

/// The limits count the bytes after they are unpacked.
async fn read_content(response: Response, answer: &Answer, payer: &Allowance) -> Result<String, String> {
    let charge = payer.charge(0);
    let too_large = |limit| format!("its body would pass {limit}");
    let admit = |bytes| {
        if bytes <= ANSWER_BYTES { charge_for_answer(&charge, bytes) } else { Err(Limit::ApiAnswer(ANSWER_BYTES)) }
    };
    let body = read_body(response, admit).await.map_err(|error| match error {
        BodyError::TooLarge(limit) => too_large(limit),
        BodyError::Broken(cause) => cause,
    })?;
    let mime = media_type(&answer.headers);
    heavy::run(body.len(), || content::json_of(mime.as_ref(), body, &answer.secrets, &charge)).map_err(too_large)
}

fn unknown(problem: String) -> CallError {
    CallError::new(Delivery::Unknown, format!("{problem}; it may have had its effect"))
}

impl Upstream for ApiUpstream {
    fn view(&self) -> &View {
        &self.view
    }

    fn connect(&self, is_needed: bool) -> BoxFuture<'_, Result<(), Unavailable>> {
        Box::pin(async move {
            let has_failed = self.api.get().is_none() && !self.listed.borrow().is_starting;
            if has_failed && !is_needed {
                self.refresh();
                return Err(Unavailable::default());
            }
            self.api().await.map(drop)
        })
    }

    fn try_login(&self) -> BoxFuture<'_, Result<(), Unavailable>> {
        Box::pin(async move {
            match self.view.missing_credential() {
                Some(_) => Ok(()),
                None => self.web(self.api().await?).await?.try_login().await,
            }
        })
    }

    fn refresh(&self) {
        if let Some(upstream) =
            self.this.upgrade().filter(|upstream| upstream.api.get().is_none() && !upstream.shared.is_loading())
        {
            tokio::spawn(async move { upstream.api().await.is_ok() });
        }
    }

    fn listed(&self) -> watch::Receiver<Arc<Listed>> {
        self.listed.subscribe()
    }

    fn call<'a>(&'a self, call: UpstreamCall<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move { self.send(call).await.unwrap_or_else(CallResult::Failed) })
    }
}
