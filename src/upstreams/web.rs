//! Sends the HTTP requests of one upstream, with its headers and its login.

use std::sync::{Arc, OnceLock};

use cellhost_frames::Limit;
use cellhost_sandbox::Charge;
use hyper::header::{AUTHORIZATION, COOKIE, LOCATION};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, redirect::Policy};
use url::{Url, form_urlencoded};

use super::{
    call_timer::CallTimer,
    credentials::Filled,
    gzip,
    oauth::{Login, missing_scopes},
    secrets::Secrets,
    upstream::Unavailable,
};
use crate::plumbing::http_client;

pub const TRACE_HEADER: &str = "traceparent";
const MOST_REDIRECTS: usize = 5;

/// It has a pool of connections of its own, so two credentials never share one.
pub struct Web {
    for_loopback: OnceLock<Result<Client, Unavailable>>,
    for_others: OnceLock<Result<Client, Unavailable>>,
    /// The entry's URL. Only requests to its origin get the entry's headers, its credentials and the token.
    home: Url,
    filled: Filled,
    login: Option<Arc<Login>>,
}

pub struct WebReply {
    pub response: Response,
    /// They must be removed from the response.
    pub secrets: Secrets,
    /// What to do, if the server wants a login, or a scope that the login lacks.
    pub advice: Option<String>,
}

pub enum WebError {
    /// Nothing was sent, or the server turned the request away for want of a login.
    NotSent(Unavailable),
    /// The request may have arrived.
    Broken(String),
}

impl From<WebError> for Unavailable {
    fn from(error: WebError) -> Self {
        match error {
            WebError::NotSent(failure) => failure,
            WebError::Broken(cause) => Self::because(cause),
        }
    }
}

impl Web {
    pub fn new(url: &Url, filled: Filled, login: Option<Arc<Login>>) -> Self {
        let login = login.filter(|_| !filled.headers.contains_key(AUTHORIZATION));
        Self { for_loopback: OnceLock::new(), for_others: OnceLock::new(), home: url.clone(), filled, login }
    }

    /// Sends a request again only if the server has said that it did not carry it out. `complete` adds the headers
    /// and the body, and `timer` runs while the request is with the server.
    pub async fn send(
        &self,
        method: &Method,
        url: &Url,
        timer: &CallTimer,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<WebReply, WebError> {
        let login = self.login.as_ref().filter(|_| url.origin() == self.home.origin());
        let token_after = async |rejected: Option<&str>| match login {
            Some(login) => login.token(rejected).await.map_err(WebError::NotSent),
            None => Ok(None),
        };
        let mut token = token_after(None).await?;
        let mut secrets = self.filled.secrets.clone();
        let mut url = url.clone();
        let mut redirects = 0;
        let (mut has_renewed, mut has_widened) = (false, false);
        loop {
            secrets.extend(token.as_deref());
            let response = self.send_once(method, &url, token.as_deref(), timer, &complete).await?;
            if let Some(target) =
                redirect_of(method, &url, &response, &self.home).filter(|_| redirects < MOST_REDIRECTS)
            {
                url = target;
                redirects += 1;
                continue;
            }
            let mut advice = None;
            match (login, response.status(), missing_scopes(&response)) {
                (Some(login), StatusCode::UNAUTHORIZED, _) if token.is_none() && !login.is_expected() => {
                    advice = login.suggestion().filter(|_| self.filled.is_empty());
                }
                (Some(login), StatusCode::UNAUTHORIZED, _) => {
                    timer.reset();
                    if token.is_none() || has_renewed {
                        return Err(WebError::NotSent(if has_renewed { login.refused() } else { login.needed() }));
                    }
                    has_renewed = true;
                    token = token_after(token.as_deref()).await?;
                    continue;
                }
                (Some(login), _, Some(scopes)) if token.is_some() => {
                    timer.reset();
                    advice = Some(login.want_scopes(scopes).await);
                    let wider = token_after(None).await?;
                    if wider != token && !has_widened {
                        has_widened = true;
                        token = wider;
                        continue;
                    }
                    timer.start();
                }
                _ => {}
            }
            return Ok(WebReply { response, secrets, advice });
        }
    }

    /// Gets the token that a request would have.
    pub async fn try_login(&self) -> Result<(), Unavailable> {
        match &self.login {
            Some(login) => login.token(None).await.map(drop),
            None => Ok(()),
        }
    }

    async fn send_once(
        &self,
        method: &Method,
        url: &Url,
        token: Option<&str>,
        timer: &CallTimer,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, WebError> {
        let client = self.client_for(url).map_err(WebError::NotSent)?;
        let not_sent = |error| WebError::NotSent(Unavailable::because(http_client::cause(&error)));
        let mut request = complete(client.request(method.clone(), url.clone()));
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let mut request = request.build().map_err(not_sent)?;
        if url.origin() == self.home.origin() {
            let own_cookies = request.headers_mut().remove(COOKIE);
            request.headers_mut().extend(self.filled.headers.clone());
            if let Some(cookies) = own_cookies {
                request.headers_mut().append(COOKIE, cookies);
            }
            set_parameters(request.url_mut(), &self.filled.query);
        }
        gzip::ask_for(request.headers_mut());
        timer.start();
        client.execute(request).await.map(gzip::unpack).map_err(|error| {
            if error.is_connect() { not_sent(error) } else { WebError::Broken(http_client::cause(&error)) }
        })
    }

    fn client_for(&self, url: &Url) -> Result<&Client, Unavailable> {
        let build = || anyhow::Ok(http_client::builder_for(url)?.redirect(Policy::none()).build()?);
        let client = if http_client::is_loopback(url) { &self.for_loopback } else { &self.for_others };
        client.get_or_init(|| build().map_err(Unavailable::because)).as_ref().map_err(Clone::clone)
    }
}

/// Where the same request is to be sent next. Most redirects would turn a write into a GET that seems to succeed, so a
/// write follows only those that keep its method.
fn redirect_of(method: &Method, url: &Url, response: &Response, home: &Url) -> Option<Url> {
    match response.status().as_u16() {
        307 | 308 => location_near(url, response.headers(), home),
        301..=303 if method.is_safe() => location_near(url, response.headers(), home),
        _ => None,
    }
}

/// The `Location` of an answer from `url`, if it has the same origin. It keeps the query of the entry's URL, `home`.
pub fn location_near(url: &Url, headers: &hyper::HeaderMap, home: &Url) -> Option<Url> {
    let mut target = url.join(str::from_utf8(headers.get(LOCATION)?.as_bytes()).ok()?).ok()?;
    target.set_username(url.username()).ok()?;
    target.set_password(url.password()).ok()?;
    for (name, value) in home.query_pairs() {
        if target.origin() == home.origin() && target.query_pairs().all(|(own, _)| own != name) {
            target.query_pairs_mut().append_pair(&name, &value);
        }
    }
    (target.origin() == url.origin()).then_some(target)
}

/// Replaces any parameters of the same names. The others keep their spelling.
fn set_parameters(url: &mut Url, parameters: &[(String, String)]) {
    if parameters.is_empty() {
        return;
    }
    let is_replaced = |piece: &str| {
        form_urlencoded::parse(piece.as_bytes()).any(|(name, _)| parameters.iter().any(|(own, _)| *own == name))
    };
    let kept: Vec<_> = url.query().unwrap_or_default().split('&').filter(|piece| !is_replaced(piece)).collect();
    url.set_query(Some(&kept.join("&")));
    url.query_pairs_mut().extend_pairs(parameters);
}

/// Charges for an answer, and for the one copy that making a result of it takes.
pub fn charge_for_answer(charge: &Charge, bytes: usize) -> Result<(), Limit> {
    charge.try_set(bytes.saturating_mul(2))
}
