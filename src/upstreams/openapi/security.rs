//! Where an API's description says to get OAuth tokens, and with which scopes.

use std::collections::BTreeSet;

use serde_json::Value;
use url::Url;

use super::operation::Reader;
use crate::{plumbing::http_client::is_web, upstreams::oauth::SecurityScheme};

/// `needs` has the `security` of each operation that is offered. Of several schemes that fit the grant, the one that
/// most operations name is taken.
pub fn read_scheme(reader: &Reader<'_, '_>, needs: &[Value], is_service: bool) -> Option<SecurityScheme> {
    let document = reader.document;
    let listed = document.at(if reader.is_swagger { "#/securityDefinitions" } else { "#/components/securitySchemes" });
    let fitting = listed.as_object()?.iter().filter_map(|(name, scheme)| {
        let scheme = addresses_in(reader, &document.resolve(scheme).ok()?, is_service)?;
        let of_each: Vec<_> = needs.iter().filter_map(|need| scopes_in(need, name)).collect();
        Some((scheme, of_each))
    });
    let (mut scheme, of_each) = fitting.min_by_key(|(_, of_each)| std::cmp::Reverse(of_each.len()))?;
    let all: BTreeSet<_> = of_each.iter().flatten().copied().collect();
    let is_always_needed = |scope: &&&str| of_each.iter().all(|scopes| scopes.contains(*scope));
    scheme.required_scopes = all.iter().filter(is_always_needed).map(|scope| (*scope).into()).collect();
    scheme.scopes = all.into_iter().map(String::from).collect();
    Some(scheme)
}

/// `None` if the operation does not name the scheme. Its alternatives are as good as each other, so the first is taken.
fn scopes_in<'a>(need: &'a Value, scheme: &str) -> Option<BTreeSet<&'a str>> {
    let scopes = need.as_array()?.iter().find_map(|alternative| alternative[scheme].as_array())?;
    Some(scopes.iter().filter_map(Value::as_str).collect())
}

fn addresses_in(reader: &Reader<'_, '_>, scheme: &Value, is_service: bool) -> Option<SecurityScheme> {
    let url = |text: &Value| {
        let url = reader.replaced.unwrap_or(reader.server).join(text.as_str().filter(|text| !text.is_empty())?).ok()?;
        is_web(&url).then(|| reader.moved(url))
    };
    let mut found = SecurityScheme::default();
    match scheme["type"].as_str()? {
        "openIdConnect" => found.metadata_url = Some(url(&scheme["openIdConnectUrl"])?),
        "oauth2" => {
            let (name, in_swagger) =
                if is_service { ("clientCredentials", "application") } else { ("authorizationCode", "accessCode") };
            let flow = if scheme["flow"] == in_swagger { scheme } else { &scheme["flows"][name] };
            found.token_url = Some(url(&flow["tokenUrl"])?);
            found.authorization_url = url(&flow["authorizationUrl"]);
            found.refresh_url = url(&flow["refreshUrl"]);
        }
        _ => return None,
    }
    let is_elsewhere = |url: &Url| url.origin() != reader.server.origin();
    found.is_in_doubt = reader.replaced.is_some_and(is_elsewhere)
        && found.token_url.iter().chain(&found.metadata_url).any(is_elsewhere);
    Some(found)
}
