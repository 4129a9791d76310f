//! Sends the HTTP requests of one upstream, with its headers and its login.

use hyper::header::AUTHORIZATION;
use reqwest::{Client, RequestBuilder, Response, StatusCode, redirect::Policy};
use url::{Origin, Url};

use super::{credentials::FilledHeaders, oauth::Login, secrets::Secrets, upstream::Unavailable};
use crate::plumbing::http_client;

const MOST_REDIRECTS: usize = 5;
const KEEP_METHOD: [StatusCode; 2] = [StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT];

/// It has a pool of connections of its own, so two credentials never share one.
pub struct Web {
    reader: Client,
    writer: Client,
    /// Only requests to this origin get the headers and the token.
    origin: Origin,
    headers: FilledHeaders,
    login: Option<Login>,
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
    /// It follows a redirect only within an origin. Most redirects would turn a write into a GET that seems to succeed,
    /// so a write follows only those that keep its method, and those in `after_writes`.
    pub fn new(
        url: &Url,
        headers: FilledHeaders,
        login: Option<Login>,
        after_writes: &'static [StatusCode],
    ) -> Result<Self, Unavailable> {
        let tls = http_client::tls(true, None).map_err(Unavailable::because)?;
        let client = |is_for_writes: bool| {
            let redirects = Policy::custom(move |attempt| {
                let is_near = attempt.previous().iter().all(|earlier| earlier.origin() == attempt.url().origin());
                let is_harmless =
                    !is_for_writes || KEEP_METHOD.iter().chain(after_writes).any(|status| *status == attempt.status());
                if is_near && is_harmless && attempt.previous().len() <= MOST_REDIRECTS {
                    attempt.follow()
                } else {
                    attempt.stop()
                }
            });
            let client = Client::builder()
                .redirect(redirects)
                .referer(false)
                .user_agent(concat!("cellhost/", env!("CARGO_PKG_VERSION")))
                .tls_backend_preconfigured(tls.clone());
            client.build().map_err(|error| Unavailable::because(http_client::cause(&error)))
        };
        let login = login.filter(|_| !headers.map.contains_key(AUTHORIZATION));
        Ok(Self { reader: client(false)?, writer: client(true)?, origin: url.origin(), headers, login })
    }

    /// Also returns the secrets that must be removed from the response.
    pub async fn send(&self, build: impl Fn(&Client) -> RequestBuilder) -> Result<(Response, Secrets), WebError> {
        let (mut rejected, mut secrets) = (None, self.headers.secrets.clone());
        loop {
            let mut request = build(&self.reader)
                .build()
                .map_err(|error| WebError::NotSent(Unavailable::because(http_client::cause(&error))))?;
            let is_home = request.url().origin() == self.origin;
            let login = self.login.as_ref().filter(|_| is_home);
            let token = match login {
                Some(login) => login.token(rejected.as_deref()).await.map_err(WebError::NotSent)?,
                None => None,
            };
            if is_home {
                let own_cookies = request.headers_mut().remove(hyper::header::COOKIE);
                request.headers_mut().extend(self.headers.map.clone());
                own_cookies.map(|cookies| request.headers_mut().append(hyper::header::COOKIE, cookies));
            }
            secrets.extend(token.as_deref());
            let client = if request.method().is_safe() { &self.reader } else { &self.writer };
            let request =
                token.iter().fold(RequestBuilder::from_parts(client.clone(), request), RequestBuilder::bearer_auth);
            let response = request.send().await.map_err(|error| match http_client::cause(&error) {
                cause if error.is_connect() => WebError::NotSent(Unavailable::because(cause)),
                cause => WebError::Broken(cause),
            })?;
            match login.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
                None => return Ok((response, secrets)),
                Some(_) if token.is_some() && rejected.is_none() => rejected = token,
                Some(login) => return Err(WebError::NotSent(login.needed())),
            }
        }
    }
}
