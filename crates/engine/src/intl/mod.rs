//! The ICU4X half of `Intl`. The modules in `js/intl` check the options and send them here as JSON.

mod answer;
mod date_pattern;
mod dates;
mod locales;
mod numbers;
mod phrases;
mod text;
mod units;

use std::cell::RefCell;

use rquickjs::{Ctx, Object, Result, Value};
use serde::Deserialize;

use self::answer::Answer;
use crate::define::define;

const RECENT_FORMATTERS: usize = 4;

thread_local! {
    /// The latest formatters, and the options that each was made of.
    static NUMBER_FORMATTERS: RefCell<Vec<(Vec<u8>, numbers::Formatter)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Request {
    Locale(locales::Request),
    Week(String),
    Zone(String),
    Zones(()),
    DefaultZone(()),
    Number(numbers::Options, String),
    CurrencyDigits(String),
    Date(dates::Options, f64),
    DatePattern(dates::Options),
    Plural(phrases::PluralOptions, String),
    PluralCategories(phrases::PluralOptions),
    List(phrases::ListOptions, Vec<String>),
    RelativeTime(phrases::RelativeOptions, String, String),
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "icu", icu)?;
    define(host, "formatNumber", format_number)?;
    text::install(host)
}

fn icu(ctx: Ctx<'_>, request: String) -> Result<Value<'_>> {
    ctx.json_parse(answer(&request).map_err(|unfit| unfit.throw(&ctx))?)
}

/// Goes round `Request`, since a report formats a number for each of its rows.
fn format_number<'js>(ctx: Ctx<'js>, options: rquickjs::String<'js>, value: String) -> Result<String> {
    let options = options.to_cstring()?;
    let formatted = NUMBER_FORMATTERS.with_borrow_mut(|recent| {
        let index = match recent.iter().position(|(made_of, _)| made_of == options.as_bytes()) {
            Some(index) => index,
            None => {
                let formatter = numbers::Formatter::new(serde_json::from_slice(options.as_bytes())?)?;
                recent.truncate(RECENT_FORMATTERS - 1);
                recent.insert(0, (options.as_bytes().into(), formatter));
                0
            }
        };
        recent[index].1.format(&value)
    });
    Ok(formatted.map_err(|unfit| unfit.throw(&ctx))?.parts.into_iter().map(|piece| piece.value).collect())
}

fn answer(request: &str) -> Answer<String> {
    use serde_json::to_string as json;
    Ok(match serde_json::from_str(request)? {
        Request::Locale(request) => json(&request.answer()?),
        Request::Week(tag) => json(&locales::week(&tag)?),
        Request::Zone(name) => json(&locales::zone_name(&name)),
        Request::DefaultZone(()) => json(&locales::default_zone()),
        Request::Zones(()) => json(&locales::zone_names()),
        Request::Number(options, value) => json(&numbers::Formatter::new(options)?.format(&value)?),
        Request::CurrencyDigits(code) => json(&numbers::currency_digits(&code)?),
        Request::Date(options, time) => json(&options.format(time)?),
        Request::DatePattern(options) => json(&options.pattern()?.to_string()),
        Request::Plural(options, value) => json(&options.select(&value)?),
        Request::PluralCategories(options) => json(&options.categories()?),
        Request::List(options, items) => json(&options.format(&items)?),
        Request::RelativeTime(options, value, unit) => json(&options.format(&value, &unit)?),
    }?)
}
