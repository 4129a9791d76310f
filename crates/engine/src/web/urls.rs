//! URLs and query strings, as the WHATWG standard has them.

use rquickjs::{Object, Result, function::Opt};
use url::{Url, form_urlencoded, quirks};

use crate::{define::define, values::lossy};

type Text<'js> = rquickjs::String<'js>;

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "parseUrl", parse)?;
    define(host, "changeUrl", change)?;
    define(host, "parseQuery", parse_query)?;
    define(host, "formatQuery", format_query)
}

/// In the order of `PARTS` in `url.js`.
fn parts(url: &Url) -> Vec<String> {
    use quirks::{hash, host, hostname, href, origin, password, pathname, port, protocol, search, username};
    let after_origin = [protocol, username, password, host, hostname, port, pathname, search, hash];
    [href(url).into(), origin(url)].into_iter().chain(after_origin.map(|part| part(url).into())).collect()
}

fn parse(input: Text<'_>, base: Opt<Text<'_>>) -> Result<Option<Vec<String>>> {
    let Ok(base) = base.0.as_ref().map(lossy).transpose()?.as_deref().map(Url::parse).transpose() else {
        return Ok(None);
    };
    Ok(Url::options().base_url(base.as_ref()).parse(&lossy(&input)?).ok().as_ref().map(parts))
}

/// A value that does not fit its part changes nothing.
fn change(href: String, part: String, value: Text<'_>) -> Result<Option<Vec<String>>> {
    let (Ok(mut url), value) = (Url::parse(&href), lossy(&value)?) else { return Ok(None) };
    match &*part {
        "protocol" => _ = quirks::set_protocol(&mut url, &value),
        "username" => _ = quirks::set_username(&mut url, &value),
        "password" => _ = quirks::set_password(&mut url, &value),
        "host" => _ = quirks::set_host(&mut url, &value),
        "hostname" => _ = quirks::set_hostname(&mut url, &value),
        "port" => _ = quirks::set_port(&mut url, &value),
        "pathname" => quirks::set_pathname(&mut url, &value),
        "search" => quirks::set_search(&mut url, &value),
        "hash" => quirks::set_hash(&mut url, &value),
        _ => {}
    }
    Ok(Some(parts(&url)))
}

fn parse_query(query: Text<'_>) -> Result<Vec<Vec<String>>> {
    Ok(form_urlencoded::parse(lossy(&query)?.as_bytes()).map(|(name, value)| vec![name.into(), value.into()]).collect())
}

fn format_query(pairs: Vec<Vec<String>>) -> String {
    let pairs = pairs.iter().filter_map(|pair| pair.first().zip(pair.get(1)));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}
