//! Language tags and time zone names.

use std::env;

use icu::{
    calendar::{Date, Gregorian},
    datetime::{FixedCalendarDateTimeFormatter, fieldsets},
    locale::{Locale, LocaleCanonicalizer, LocaleExpander},
    time::zone::iana::IanaParserExtended,
};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::{Answer, Unfit};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    Canonical(String),
    Maximal(String),
    Minimal(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    tag: String,
    base_name: String,
    has_data: bool,
}

impl Request {
    pub(super) fn answer(&self) -> Answer<Described> {
        let (Self::Canonical(tag) | Self::Maximal(tag) | Self::Minimal(tag)) = self;
        let parsed = tag.parse().ok().filter(|_| !tag.contains('_'));
        let mut locale: Locale = parsed.ok_or_else(|| Unfit(format!("Invalid language tag: {tag}")))?;
        LocaleCanonicalizer::new_extended().canonicalize(&mut locale);
        match self {
            Self::Canonical(_) => {}
            Self::Maximal(_) => _ = LocaleExpander::new_extended().maximize(&mut locale.id),
            Self::Minimal(_) => _ = LocaleExpander::new_extended().minimize(&mut locale.id),
        }
        Ok(Described { tag: locale.to_string(), base_name: locale.id.to_string(), has_data: has_data(&locale)? })
    }
}

/// ICU4X falls back to its root locale in silence, and only that calls January "M01".
fn has_data(locale: &Locale) -> Answer<bool> {
    let months = FixedCalendarDateTimeFormatter::<Gregorian, _>::try_new((&locale.id).into(), fieldsets::M::long())?;
    Ok(months.format(&Date::try_new_gregorian(2000, 1, 1)?).to_string() != "M01")
}

pub fn default_locale() -> String {
    let setting =
        ["LC_ALL", "LC_MESSAGES", "LANG"].iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    let tag = setting.unwrap_or_default().split(['.', '@']).next().unwrap_or_default().replace('_', "-");
    tag.parse::<Locale>().ok().filter(|_| tag != "POSIX").map_or_else(|| "en-US".into(), |locale| locale.to_string())
}

/// `None` if the machine's zone has no IANA name.
pub fn default_zone() -> Option<String> {
    TimeZone::try_system().map_or_else(|_| Some("UTC".into()), |zone| zone_name(zone.iana_name()?))
}

/// The usual spelling of a zone's name, if there is such a zone.
pub fn zone_name(name: &str) -> Option<String> {
    let known = IanaParserExtended::new().parse(name);
    let name = if matches!(known.canonical, "Etc/UTC" | "Etc/GMT") { "UTC" } else { known.canonical };
    (!known.time_zone.is_unknown()).then(|| name.into())
}

pub fn zone_names() -> Vec<&'static str> {
    let mut names: Vec<_> = IanaParserExtended::new().iter().map(|zone| zone.canonical).collect();
    names.retain(|name| name.contains('/') && !name.starts_with("Etc/"));
    names.sort_unstable();
    names
}
