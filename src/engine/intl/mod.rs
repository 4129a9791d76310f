//! The ICU4X half of `Intl`. The modules in `js/intl` check the options and send them here as JSON.

mod date_pattern;
mod dates;
mod locales;
mod numbers;
mod phrases;
mod text;
mod units;

use std::fmt::{self, Write};

use rquickjs::{Ctx, Exception, Object, Result, Value};
use serde::{Deserialize, Serialize};
use writeable::{Part, PartsWrite};

use super::define;

/// Becomes a `RangeError` with this text.
#[derive(Debug)]
struct Unfit(String);

impl<E: std::error::Error> From<E> for Unfit {
    fn from(error: E) -> Self {
        unsupported(format_args!("this request ({error})"))
    }
}

fn unsupported(what: impl fmt::Display) -> Unfit {
    Unfit(format!("{what} is not supported by this host's Intl"))
}

type Answer<T> = std::result::Result<T, Unfit>;

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
enum Width {
    Long,
    Short,
    Narrow,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Request {
    Locale(locales::Request),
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
    text::install(host)
}

fn icu(ctx: Ctx<'_>, request: String) -> Result<Value<'_>> {
    ctx.json_parse(answer(&request).map_err(|unfit| unfit.throw(&ctx))?)
}

fn answer(request: &str) -> Answer<String> {
    use serde_json::to_string as json;
    Ok(match serde_json::from_str(request)? {
        Request::Locale(request) => json(&request.answer()?),
        Request::Zone(name) => json(&locales::zone_name(&name)),
        Request::DefaultZone(()) => json(&locales::default_zone()),
        Request::Zones(()) => json(&locales::zone_names()),
        Request::Number(options, value) => json(&options.format(&value)?),
        Request::CurrencyDigits(code) => json(&numbers::currency_digits(&code)?),
        Request::Date(options, time) => json(&options.format(time)?),
        Request::DatePattern(options) => json(&options.pattern()?.to_string()),
        Request::Plural(options, value) => json(&options.select(&value)?),
        Request::PluralCategories(options) => json(&options.categories()?),
        Request::List(options, items) => json(&options.format(&items)?),
        Request::RelativeTime(options, value, unit) => json(&options.format(&value, &unit)?),
    }?)
}

impl Unfit {
    fn throw(self, ctx: &Ctx<'_>) -> rquickjs::Error {
        Exception::throw_range(ctx, &self.0)
    }
}

/// What `formatToParts` returns.
#[derive(Default, Serialize)]
#[serde(transparent)]
struct Parts {
    parts: Vec<Piece>,
    /// The type of the text that is being written.
    #[serde(skip)]
    current: Option<&'static str>,
}

#[derive(Serialize)]
struct Piece {
    r#type: &'static str,
    value: String,
}

impl Parts {
    fn push(&mut self, kind: &'static str, text: &str) {
        match self.parts.last_mut() {
            Some(last) if last.r#type == kind => last.value.push_str(text),
            _ if text.is_empty() => {}
            _ => self.parts.push(Piece { r#type: kind, value: text.into() }),
        }
    }
}

impl Write for Parts {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(self.current.unwrap_or("literal"), text);
        Ok(())
    }
}

impl PartsWrite for Parts {
    type SubPartsWrite = Self;

    fn with_part(&mut self, part: Part, mut write: impl FnMut(&mut Self) -> fmt::Result) -> fmt::Result {
        let outer = self.current;
        self.current = match (outer, part.value) {
            (Some("second"), "decimal") => None,
            (Some("second"), "fraction") => Some("fractionalSecond"),
            // The digits of a date's field are part of that field.
            (Some(field), "integer" | "minusSign") => Some(field),
            (_, kind) => Some(kind),
        };
        let written = write(self);
        self.current = outer;
        written
    }
}
