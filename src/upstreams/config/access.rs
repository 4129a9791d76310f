//! The keys of an entry that say how to get into a server on the web: `headers`, the query of `url`, and `oauth`.

use anyhow::{Context, bail, ensure};
use hyper::header::{HeaderName, HeaderValue};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{fields::Fields, variables::Variables};
use crate::{
    plumbing::http_client::is_web,
    upstreams::{
        credentials::{PLACEHOLDER, Templates},
        oauth::{OAuthOptions, Resource},
    },
};

pub fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(is_web)
}

pub fn without_credentials(text: String) -> anyhow::Result<String> {
    ensure!(!text.contains(PLACEHOLDER), "{PLACEHOLDER}NAME}} can stand only in its headers, and in its url's query");
    Ok(text)
}

/// Reads an entry's `url`. The parameters that name a credential move from it to `templates`.
pub fn read_url(text: &str, templates: &mut Templates) -> anyhow::Result<Url> {
    without_credentials(text.split('?').next().unwrap_or_default().into())?;
    let mut url = web_url(text).context("its url must start with http:// or https://")?;
    let query = url.query().unwrap_or_default().to_owned();
    let (named, fixed): (Vec<_>, Vec<_>) = query.split('&').partition(|piece| piece.contains(PLACEHOLDER));
    let pairs = |pieces: &[&str]| form_urlencoded::parse(pieces.join("&").as_bytes()).into_owned().collect();
    templates.query = pairs(&named);
    templates.fixed_query = pairs(&fixed);
    if !named.is_empty() {
        url.set_query(Some(&*fixed.join("&")).filter(|query| !query.is_empty()));
    }
    Ok(url)
}

pub fn read_headers(fields: &mut Fields, variables: &Variables<'_>) -> anyhow::Result<Vec<(HeaderName, String)>> {
    let written = [fields.pairs("headers")?, fields.pairs("http_headers")?].concat();
    let mut headers: Vec<_> = written.into_iter().map(|(name, value)| (name, variables.expand_words(&value))).collect();
    for (name, variable) in fields.pairs("env_http_headers")? {
        headers.extend(variables.of_host(&variable).map(|value| (name, value)));
    }
    let token = fields.text("bearer_token_env_var")?.and_then(|variable| variables.of_host(&variable));
    headers.extend(token.map(|token| ("authorization".into(), format!("Bearer {token}"))));
    let checked = headers.into_iter().map(|(name, value)| {
        ensure!(HeaderValue::from_str(&value).is_ok(), "its header {name:?} must be one line of text");
        Ok((name.parse::<HeaderName>().with_context(|| format!("{name:?} is not a header's name"))?, value))
    });
    checked.collect()
}

pub fn read_oauth(
    fields: &mut Fields,
    variables: &Variables<'_>,
    is_strict: bool,
) -> anyhow::Result<Option<OAuthOptions>> {
    let scopes = fields.names("scopes")?;
    let Some(mut table) = fields.table("oauth").or_else(|| fields.table("auth")) else {
        return Ok(scopes.map(|scopes| OAuthOptions { scopes, ..OAuthOptions::default() }));
    };
    let text = |table: &mut Fields, key| anyhow::Ok(table.text(key)?.map(|text| variables.expand_words(&text)));
    let url = |table: &mut Fields, key| {
        let parse = |text: String| web_url(&text).with_context(|| format!("its oauth {key} must be an http(s) URL"));
        text(table, key)?.map(parse).transpose()
    };
    let client_id = text(&mut table, "client_id")?;
    let client_secret = text(&mut table, "client_secret")?;
    let is_service = match text(&mut table, "grant")?.as_deref() {
        None | Some("authorization_code") => false,
        Some("client_credentials") if client_id.is_some() && client_secret.is_some() => true,
        Some(_) => {
            bail!("its oauth grant must be authorization_code, or client_credentials with client_id and client_secret")
        }
    };
    let resource = match text(&mut table, "resource")?.as_deref() {
        None | Some("true") => Resource::Usual,
        Some("" | "false") => Resource::LeftOut,
        Some(name) => Resource::Named(name.into()),
    };
    let options = OAuthOptions {
        client_id,
        client_secret,
        is_service,
        resource,
        audience: text(&mut table, "audience")?,
        issuer: url(&mut table, "issuer")?,
        authorization_url: url(&mut table, "authorization_url")?,
        token_url: url(&mut table, "token_url")?,
        scopes: table.names("scopes")?.or(scopes).unwrap_or_default(),
        callback_port: table.number("callback_port")?.unwrap_or_default() as u16,
        is_shared: table.flag("shared")?.unwrap_or_default(),
    };
    table.take_if("enabled", |value| *value == Value::Bool(true));
    table.finish(is_strict)?;
    Ok(Some(options))
}
