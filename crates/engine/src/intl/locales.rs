//! Language tags and time zone names.

use icu::{
    calendar::{Date, Gregorian, week::WeekInformation},
    datetime::{FixedCalendarDateTimeFormatter, fieldsets},
    locale::{Locale, LocaleCanonicalizer, LocaleExpander},
    time::zone::iana::IanaParserExtended,
};
use serde::{Deserialize, Serialize};

use super::answer::{Answer, Unfit};
use crate::world::zone;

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

/// Days count from Monday, which is 1.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Week {
    first_day: u8,
    weekend: Vec<u8>,
}

pub fn week(tag: &str) -> Answer<Week> {
    let mut locale: Locale = tag.parse()?;
    // The week belongs to a region, which a tag such as `de` only implies.
    LocaleExpander::new_extended().maximize(&mut locale.id);
    let week = WeekInformation::try_new((&locale).into())?;
    let mut weekend: Vec<_> = week.weekend().map(|day| day as u8).collect();
    weekend.sort_unstable();
    Ok(Week { first_day: week.first_weekday as u8, weekend })
}

/// ICU4X falls back to its root locale in silence, and only that calls January "M01".
fn has_data(locale: &Locale) -> Answer<bool> {
    let months = FixedCalendarDateTimeFormatter::<Gregorian, _>::try_new((&locale.id).into(), fieldsets::M::long())?;
    Ok(months.format(&Date::try_new_gregorian(2000, 1, 1)?).to_string() != "M01")
}

/// `None` if the cell's zone has no IANA name.
pub fn default_zone() -> Option<String> {
    zone_name(zone::current().iana_name()?)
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
