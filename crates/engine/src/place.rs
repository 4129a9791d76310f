//! The time zone and locale of this host, which cells take as their own.

use std::env;

use cellhost_frames::Place;
use icu::locale::Locale;
use jiff::tz::TimeZone;

pub fn zone() -> TimeZone {
    TimeZone::try_system().unwrap_or(TimeZone::UTC)
}

pub fn locale() -> String {
    let setting =
        ["LC_ALL", "LC_MESSAGES", "LANG"].iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    let tag = setting.unwrap_or_default().split(['.', '@']).next().unwrap_or_default().replace('_', "-");
    tag.parse::<Locale>().ok().filter(|_| tag != "POSIX").map_or_else(|| "en-US".into(), |locale| locale.to_string())
}

/// Names them, so that another host can go on with a run that began here.
pub fn here() -> Place {
    let rule = || env::var("TZ").ok().filter(|rule| TimeZone::posix(rule).is_ok());
    Place { zone: zone().iana_name().map(Into::into).or_else(rule).unwrap_or_default(), locale: locale() }
}

/// The zone that a [`Place`] names, if this host knows it.
pub fn zone_named(name: &str) -> Option<TimeZone> {
    TimeZone::get(name).or_else(|_| TimeZone::posix(name)).ok()
}
