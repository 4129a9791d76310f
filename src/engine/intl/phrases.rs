//! `Intl.PluralRules`, `Intl.ListFormat` and `Intl.RelativeTimeFormat`.

use icu::locale::fallback::LocaleFallbacker;
use icu::{
    list::{
        ListFormatter,
        options::{ListFormatterOptions, ListLength},
    },
    locale::Locale,
    plurals::{PluralCategory, PluralRules},
};
use icu_experimental::relativetime::{RelativeTimeFormatter, RelativeTimeFormatterOptions, options::Numeric};
use icu_provider_adapters::fallback::LocaleFallbackProvider;
use icu_provider_blob::BlobDataProvider;
use serde::Deserialize;
use writeable::Writeable;

use super::{
    Answer, Parts, Unfit, Width,
    numbers::{Digits, decimal},
};

#[derive(Deserialize)]
pub struct PluralOptions {
    locale: String,
    r#type: String,
    #[serde(flatten)]
    digits: Digits,
}

impl PluralOptions {
    pub(super) fn select(&self, value: &str) -> Answer<String> {
        Ok(category_name(self.rules()?.category_for(&self.digits.round(decimal(value)?))))
    }

    pub(super) fn categories(&self) -> Answer<Vec<String>> {
        Ok(self.rules()?.categories().map(category_name).collect())
    }

    fn rules(&self) -> Answer<PluralRules> {
        let prefs = (&self.locale.parse::<Locale>()?).into();
        Ok(if self.r#type == "ordinal" {
            PluralRules::try_new_ordinal(prefs)
        } else {
            PluralRules::try_new_cardinal(prefs)
        }?)
    }
}

fn category_name(category: PluralCategory) -> String {
    format!("{category:?}").to_lowercase()
}

#[derive(Deserialize)]
pub struct ListOptions {
    locale: String,
    r#type: String,
    style: Width,
}

impl ListOptions {
    pub(super) fn format(&self, items: &[String]) -> Answer<Parts> {
        let options = ListFormatterOptions::default().with_length(match self.style {
            Width::Long => ListLength::Wide,
            Width::Short => ListLength::Short,
            Width::Narrow => ListLength::Narrow,
        });
        let construct = match self.r#type.as_str() {
            "disjunction" => ListFormatter::try_new_or,
            "unit" => ListFormatter::try_new_unit,
            _ => ListFormatter::try_new_and,
        };
        let mut parts = Parts::default();
        construct((&self.locale.parse::<Locale>()?).into(), options)?
            .format(items.iter())
            .write_to_parts(&mut parts)?;
        Ok(parts)
    }
}

#[derive(Deserialize)]
pub struct RelativeOptions {
    locale: String,
    style: Width,
    numeric: String,
    #[serde(flatten)]
    digits: Digits,
}

impl RelativeOptions {
    pub(super) fn format(&self, value: &str, unit: &str) -> Answer<Parts> {
        use RelativeTimeFormatter as F;
        let by_width = match unit.strip_suffix('s').unwrap_or(unit) {
            "second" => [
                F::try_new_long_second_with_buffer_provider,
                F::try_new_short_second_with_buffer_provider,
                F::try_new_narrow_second_with_buffer_provider,
            ],
            "minute" => [
                F::try_new_long_minute_with_buffer_provider,
                F::try_new_short_minute_with_buffer_provider,
                F::try_new_narrow_minute_with_buffer_provider,
            ],
            "hour" => [
                F::try_new_long_hour_with_buffer_provider,
                F::try_new_short_hour_with_buffer_provider,
                F::try_new_narrow_hour_with_buffer_provider,
            ],
            "day" => [
                F::try_new_long_day_with_buffer_provider,
                F::try_new_short_day_with_buffer_provider,
                F::try_new_narrow_day_with_buffer_provider,
            ],
            "week" => [
                F::try_new_long_week_with_buffer_provider,
                F::try_new_short_week_with_buffer_provider,
                F::try_new_narrow_week_with_buffer_provider,
            ],
            "month" => [
                F::try_new_long_month_with_buffer_provider,
                F::try_new_short_month_with_buffer_provider,
                F::try_new_narrow_month_with_buffer_provider,
            ],
            "quarter" => [
                F::try_new_long_quarter_with_buffer_provider,
                F::try_new_short_quarter_with_buffer_provider,
                F::try_new_narrow_quarter_with_buffer_provider,
            ],
            "year" => [
                F::try_new_long_year_with_buffer_provider,
                F::try_new_short_year_with_buffer_provider,
                F::try_new_narrow_year_with_buffer_provider,
            ],
            _ => {
                return Err(Unfit(format!(
                    "Invalid unit argument for Intl.RelativeTimeFormat.prototype.format() '{unit}'"
                )));
            }
        };
        let numeric = if self.numeric == "auto" { Numeric::Auto } else { Numeric::Always };
        let options = RelativeTimeFormatterOptions::default().with_numeric(numeric);
        let data = BlobDataProvider::try_new_from_static_blob(include_bytes!(concat!(
            env!("OUT_DIR"),
            "/relative_time.blob"
        )))?;
        let data = LocaleFallbackProvider::new(data, LocaleFallbacker::new().static_to_owned());
        let formatter = by_width[self.style as usize](&data, (&self.locale.parse::<Locale>()?).into(), options)?;
        let mut parts = Parts::default();
        formatter.format(self.digits.round(decimal(value)?)).write_to_parts(&mut parts)?;
        Ok(parts)
    }
}
