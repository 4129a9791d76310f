//! `Intl.PluralRules`, `Intl.ListFormat` and `Intl.RelativeTimeFormat`.

use icu::{
    list::{
        ListFormatter,
        options::{ListFormatterOptions, ListLength},
    },
    locale::Locale,
    plurals::{PluralCategory, PluralRules},
};
use icu_experimental::relativetime::{RelativeTimeFormatter, RelativeTimeFormatterOptions, options::Numeric};
use serde::Deserialize;
use writeable::Writeable;

use super::{
    answer::{Answer, Parts, Unfit, Width},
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
            "second" => [F::try_new_long_second, F::try_new_short_second, F::try_new_narrow_second],
            "minute" => [F::try_new_long_minute, F::try_new_short_minute, F::try_new_narrow_minute],
            "hour" => [F::try_new_long_hour, F::try_new_short_hour, F::try_new_narrow_hour],
            "day" => [F::try_new_long_day, F::try_new_short_day, F::try_new_narrow_day],
            "week" => [F::try_new_long_week, F::try_new_short_week, F::try_new_narrow_week],
            "month" => [F::try_new_long_month, F::try_new_short_month, F::try_new_narrow_month],
            "quarter" => [F::try_new_long_quarter, F::try_new_short_quarter, F::try_new_narrow_quarter],
            "year" => [F::try_new_long_year, F::try_new_short_year, F::try_new_narrow_year],
            _ => {
                return Err(Unfit(format!(
                    "Invalid unit argument for Intl.RelativeTimeFormat.prototype.format() '{unit}'"
                )));
            }
        };
        let numeric = if self.numeric == "auto" { Numeric::Auto } else { Numeric::Always };
        let options = RelativeTimeFormatterOptions::default().with_numeric(numeric);
        let formatter = by_width[self.style as usize]((&self.locale.parse::<Locale>()?).into(), options)?;
        let (mut parts, mut value) = (Parts::default(), self.digits.round(decimal(value)?));
        // ICU4X has words such as "today" only for 0, and the standard uses them for -0 too.
        let unsigned = value.clone().with_sign(fixed_decimal::Sign::None);
        let has_words = || !formatter.format(unsigned.clone()).to_string().contains(char::is_numeric);
        if numeric == Numeric::Auto && value.is_zero() && has_words() {
            value = unsigned;
        }
        formatter.format(value).write_to_parts(&mut parts)?;
        Ok(parts)
    }
}
