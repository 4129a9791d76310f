//! An API as one caller with one set of credentials sees it.

use std::sync::{Arc, OnceLock, Weak};

use cellhost_frames::{CallError, CallResult, Delivery, Limit, MIB};
use futures_util::future::BoxFuture;
use hyper::StatusCode;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout_at},
};

use super::{
    answer,
    load::{Api, SharedApi},
    request::Request,
};
use crate::{
    plumbing::{
        heavy,
        http_client::{BodyError, read_body},
    },
    upstreams::{
        config::{Kind, UpstreamsConfig},
        oauth::Login,
        upstream::{Listed, Unavailable, Upstream, UpstreamCall},
        view::View,
        web::{Web, WebError},
    },
};

const ANSWER_BYTES: usize = 32 * MIB;
/// A quarter of what the API allows in all, so that one caller cannot keep the others waiting.
const CALLS_IN_FLIGHT: usize = 16;
const MOST_RETRIES: usize = 5;

pub struct ApiUpstream {
    shared: Arc<SharedApi>,
    view: View,
    config: Arc<UpstreamsConfig>,
    listed: watch::Sender<Arc<Listed>>,
    api: OnceLock<Arc<Api>>,
    web: OnceLock<Result<Web, Unavailable>>,
    in_flight: Semaphore,
    this: Weak<Self>,
}

impl ApiUpstream {
    pub(in crate::upstreams) fn new(shared: Arc<SharedApi>, view: View, config: Arc<UpstreamsConfig>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            listed: watch::Sender::new(Arc::new(Listed::starting(&view.server))),
            shared,
            view,
            config,
            api: OnceLock::new(),
            web: OnceLock::new(),
            in_flight: Semaphore::new(CALLS_IN_FLIGHT),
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

    fn web(&self, api: &Api) -> Result<&Web, Unavailable> {
        let View { server, caller, spec, .. } = &self.view;
        let make = || {
            let Kind::Api(_, access) = &spec.kind else { return Err(Unavailable::because("it is no API")) };
            let headers = self.view.headers()?;
            let login = access
                .oauth
                .clone()
                .map(|options| Login::new(server, &api.server, options, &self.config.login_folder, caller));
            Web::new(&api.server, headers, login, &[StatusCode::SEE_OTHER])
        };
        self.web.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    async fn send(&self, call: UpstreamCall<'_>, deadline: Instant) -> Result<CallResult, CallError> {
        let server = self.name();
        let not_sent = |failure: Unavailable| {
            if failure.advice.is_none() {
                tracing::warn!(server, "cannot reach an API: {}", failure.cause);
            }
            CallError::not_sent(format_args!("{server} is not available: {}", failure.for_callers()))
        };
        let lost = |cause| unknown(format!("the call to {server} failed: {cause}"));
        let api = self.api().await.map_err(not_sent)?;
        let operation = api
            .operations
            .get(call.tool)
            .ok_or_else(|| CallError::not_sent("the API has no such operation any more"))?;
        let Request { url, headers, payload } = Request::of(operation, call.input).map_err(CallError::not_sent)?;
        let web = self.web(api).map_err(not_sent)?;
        let mut retries_left = if operation.method.is_safe() { MOST_RETRIES } else { 0 };
        loop {
            let turn = (self.in_flight.acquire().await, self.shared.in_flight.acquire().await);
            let sent = web.send(|client| {
                let request = client.request(operation.method.clone(), url.clone()).headers(headers.clone());
                payload.iter().fold(request, |request, payload| payload.attach(request))
            });
            let (mut response, secrets) = sent.await.map_err(|error| match error {
                WebError::NotSent(failure) => not_sent(failure),
                WebError::Broken(cause) => lost(cause),
            })?;
            let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
            if let Some(pause) = answer::retry_after(status, &headers)
                .filter(|pause| retries_left > 0 && *pause < deadline - Instant::now())
            {
                drop((response, turn));
                tokio::time::sleep(pause).await;
                retries_left -= 1;
                continue;
            }
            let charge = call.payer.charge(0);
            let fits = |bytes| (charge.set(bytes), bytes <= ANSWER_BYTES && call.payer.exhausted().is_none()).1;
            let body = read_body(response, fits).await.map_err(|error| match error {
                BodyError::TooLarge => {
                    let limit = call.payer.exhausted().unwrap_or(Limit::ApiAnswer(ANSWER_BYTES));
                    unknown(format!("{server} answered HTTP {status} with more than {limit}"))
                }
                BodyError::Broken(cause) => lost(cause),
            })?;
            return Ok(heavy::run(body.len(), || answer::result_of(server, (status, &headers), body, &secrets)));
        }
    }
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
        Box::pin(async move {
            let time = self.config.call_time(&self.view.spec);
            let deadline = Instant::now() + time;
            let late = |_| {
                let (server, limit) = (self.name(), Limit::McpCall(time));
                Err(unknown(format!("the call was cancelled: {server} did not answer within {limit}")))
            };
            timeout_at(deadline, self.send(call, deadline))
                .await
                .unwrap_or_else(late)
                .unwrap_or_else(CallResult::Failed)
        })
    }
}
