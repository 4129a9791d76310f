//! `Intl.NumberFormat`.
//!
//! ICU4X's currency, percent and compact formatters round by themselves and take no options. So the
//! digits are made here, and those formatters only say what stands around them.

use fixed_decimal::{Decimal, Sign, SignDisplay, SignedRoundingMode, UnsignedRoundingMode};
use icu::{
    decimal::{CompactDecimalFormatter, DecimalFormatter, options::GroupingStrategy},
    locale::Locale,
};
use icu_experimental::dimension::{
    currency::{
        CurrencyType,
        formatter::CurrencyFormatter,
        options::{CurrencyFormatterOptions, CurrencyUsage},
    },
    percent::{
        formatter::PercentFormatter,
        options::{Display, PercentFormatterOptions},
    },
};
use serde::Deserialize;
use writeable::Writeable;

use super::{
    answer::{Answer, Parts, Width, unsupported},
    units,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    locale: String,
    style: String,
    #[serde(default)]
    currency: String,
    #[serde(default)]
    currency_display: String,
    #[serde(default)]
    currency_sign: String,
    #[serde(default)]
    unit: String,
    unit_display: Option<Width>,
    notation: String,
    compact_display: Option<Width>,
    use_grouping: serde_json::Value,
    sign_display: String,
    #[serde(flatten)]
    digits: Digits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Digits {
    minimum_integer_digits: i16,
    minimum_fraction_digits: Option<i16>,
    maximum_fraction_digits: Option<i16>,
    minimum_significant_digits: Option<i16>,
    maximum_significant_digits: Option<i16>,
    rounding_mode: String,
    rounding_priority: String,
    trailing_zero_display: String,
}

impl Digits {
    pub fn round(&self, mut value: Decimal) -> Decimal {
        use {SignedRoundingMode as Signed, UnsignedRoundingMode as Unsigned};
        let mode = match self.rounding_mode.as_str() {
            "ceil" => Signed::Ceil,
            "floor" => Signed::Floor,
            "halfCeil" => Signed::HalfCeil,
            "halfFloor" => Signed::HalfFloor,
            "expand" => Signed::Unsigned(Unsigned::Expand),
            "trunc" => Signed::Unsigned(Unsigned::Trunc),
            "halfTrunc" => Signed::Unsigned(Unsigned::HalfTrunc),
            "halfEven" => Signed::Unsigned(Unsigned::HalfEven),
            _ => Signed::Unsigned(Unsigned::HalfExpand),
        };
        let significant = |value: &Decimal, digits: i16| value.nonzero_magnitude_start().saturating_sub(digits - 1);
        let by_fraction = self.maximum_fraction_digits.map(|digits| -digits);
        let by_significance =
            self.maximum_significant_digits.map(|digits| significant(&value, digits)).filter(|&position| {
                by_fraction.is_none_or(|other| (position <= other) == (self.rounding_priority == "morePrecision"))
            });
        value.round_with_mode(by_significance.or(by_fraction).unwrap_or_default(), mode);
        let last_shown = match by_significance {
            Some(_) => significant(&value, self.minimum_significant_digits.unwrap_or(1)),
            None => -self.minimum_fraction_digits.unwrap_or_default(),
        };
        value.absolute.trim_start();
        value.absolute.trim_end();
        if self.trailing_zero_display == "auto" || value.nonzero_magnitude_end() < 0 {
            value.absolute.pad_end(last_shown);
        }
        value.absolute.pad_start(self.minimum_integer_digits);
        value
    }
}

/// Reads a number as JavaScript prints it.
pub fn decimal(text: &str) -> Answer<Decimal> {
    Ok(text.replace("e+", "e").parse()?)
}

pub fn currency_digits(code: &str) -> Answer<usize> {
    let one = CurrencyFormatter::try_new_code(Default::default(), currency(code)?, Default::default())?;
    Ok(one.format_fixed_decimal(&1.into()).to_string().matches('0').count())
}

fn currency(code: &str) -> Answer<CurrencyType> {
    Ok(code.to_ascii_lowercase().parse()?)
}

fn write_digits(
    parts: &mut Parts,
    plain: &DecimalFormatter,
    mut digits: Decimal,
    grouping: GroupingStrategy,
) -> Answer<()> {
    // Some locales leave four digits ungrouped, and ICU4X follows them even when told not to. A fifth makes it group.
    let needs_fifth = grouping == GroupingStrategy::Always && *digits.magnitude_range().end() == 3;
    if needs_fifth {
        digits.absolute.pad_start(5);
    }
    let first = parts.parts.len();
    plain.format(&digits).write_to_parts(parts)?;
    parts.parts.get_mut(first).filter(|_| needs_fifth).map(|leading| leading.value.remove(0));
    Ok(())
}

/// ICU4X has no data for this.
fn exponent_separator(locale: &Locale) -> Answer<&'static str> {
    Ok(match locale.id.language.as_str() {
        "et" | "lt" | "sv" => "×10^",
        "el" | "sk" | "sl" => "e",
        "en" if locale.id.to_string() == "en-AU" => "e",
        "uk" => "Е",
        "ar" | "fa" | "ps" => return Err(unsupported("an exponent in this locale")),
        _ => "E",
    })
}

/// The text before and after the digits, and whether there are any: French says "mille".
type Surroundings = (String, String, bool);

pub struct Formatter {
    options: Options,
    locale: Locale,
    grouping: GroupingStrategy,
    plain: DecimalFormatter,
    compact: Option<CompactDecimalFormatter>,
    /// For each sign that has come up, if the surroundings depend on nothing else.
    by_sign: Vec<(Sign, Surroundings)>,
}

impl Formatter {
    pub(super) fn new(options: Options) -> Answer<Self> {
        let locale: Locale = options.locale.parse()?;
        let compact = match options.compact_display {
            Some(Width::Long) if options.style != "currency" => {
                Some(CompactDecimalFormatter::try_new_long((&locale).into(), Default::default())?)
            }
            Some(_) => Some(CompactDecimalFormatter::try_new_short((&locale).into(), Default::default())?),
            None => None,
        };
        let grouping = match options.use_grouping.as_str() {
            Some("auto") => GroupingStrategy::Auto,
            Some("min2") => GroupingStrategy::Min2,
            Some(_) => GroupingStrategy::Always,
            None => GroupingStrategy::Never,
        };
        let plain = DecimalFormatter::try_new((&locale).into(), grouping.into())?;
        Ok(Self { options, locale, grouping, plain, compact, by_sign: Vec::new() })
    }

    pub(super) fn format(&mut self, text: &str) -> Answer<Parts> {
        let Self { options, locale, grouping, plain, compact, by_sign } = self;
        let special = match text {
            "NaN" => Some(("nan", "NaN", "0")),
            "Infinity" => Some(("infinity", "∞", "2")),
            "-Infinity" => Some(("infinity", "∞", "-2")),
            _ => None,
        };
        let mut value = decimal(special.map_or(text, |(.., stand_in)| stand_in))?;
        if options.style == "percent" {
            value.absolute.multiply_pow10(2);
        }
        let (mut shown, exponent) = options.scale(&value, compact.as_ref());
        shown.apply_sign_display(match options.sign_display.as_str() {
            "never" => SignDisplay::Never,
            "always" => SignDisplay::Always,
            "exceptZero" => SignDisplay::ExceptZero,
            "negative" => SignDisplay::Negative,
            _ => SignDisplay::Auto,
        });
        let varies = compact.is_some() || options.unit_display.is_some() || options.currency_display == "name";
        let compact = compact.as_ref().filter(|_| exponent != 0).map(|compact| (compact, exponent));
        let (before, after, has_digits) = match by_sign.iter().find(|(sign, _)| *sign == shown.sign) {
            Some((_, known)) => known.clone(),
            None => {
                let found = options.surroundings(locale, &shown, compact, plain)?;
                by_sign.extend((!varies).then(|| (shown.sign, found.clone())));
                found
            }
        };

        let mut parts = Parts::default();
        options.push_affix(&mut parts, &before, compact.is_some());
        match special {
            Some((kind, symbol, _)) => parts.push(kind, symbol),
            None if has_digits => write_digits(&mut parts, plain, shown.with_sign(Sign::None), *grouping)?,
            None => {}
        }
        if matches!(options.notation.as_str(), "scientific" | "engineering") && special.is_none() {
            parts.push("exponentSeparator", exponent_separator(locale)?);
            parts.push("exponentMinusSign", if exponent < 0 { "-" } else { "" });
            parts.push("exponentInteger", &plain.format(&exponent.unsigned_abs().into()).to_string());
        }
        options.push_affix(&mut parts, &after, compact.is_some());
        Ok(parts)
    }
}

impl Options {
    /// The rounded digits to show, and the power of ten that the notation moves out of them.
    fn scale(&self, value: &Decimal, compact: Option<&CompactDecimalFormatter>) -> (Decimal, i16) {
        let at_magnitude = |magnitude: i16| {
            let exponent = match (self.notation.as_str(), compact) {
                ("scientific", _) => magnitude,
                ("engineering", _) => magnitude - magnitude.rem_euclid(3),
                (_, Some(compact)) => compact.compact_exponent_for_magnitude(magnitude).into(),
                _ => 0,
            };
            let mut scaled = value.clone();
            scaled.absolute.multiply_pow10(exponent.saturating_neg());
            (self.digits.round(scaled), exponent)
        };
        let magnitude = value.nonzero_magnitude_start();
        let (shown, exponent) = at_magnitude(magnitude);
        let carried = !shown.is_zero() && shown.nonzero_magnitude_start().saturating_add(exponent) > magnitude;
        if carried { at_magnitude(magnitude.saturating_add(1)) } else { (shown, exponent) }
    }

    fn surroundings(
        &self,
        locale: &Locale,
        shown: &Decimal,
        compact: Option<(&CompactDecimalFormatter, i16)>,
        plain: &DecimalFormatter,
    ) -> Answer<Surroundings> {
        let sample = match (self.style.as_str(), compact) {
            ("currency", _) => self.currency_sample(locale, shown, compact.map(|(_, exponent)| exponent))?,
            ("percent", Some(_)) => return Err(unsupported("a compact percentage of this size")),
            ("percent", None) => {
                let display = if shown.sign == Sign::Positive { Display::ExplicitSign } else { Display::Standard };
                let options = PercentFormatterOptions::from(display);
                let sign = if shown.sign == Sign::Negative { Sign::Negative } else { Sign::None };
                PercentFormatter::try_new(locale.into(), options)?.format(&Decimal::from(1).with_sign(sign)).to_string()
            }
            (_, Some((compact, exponent))) => compact.format_with_exponent(shown, exponent as u8)?.to_string(),
            (_, None) => plain.format(shown).to_string(),
        };
        let before = sample.split(char::is_numeric).next().unwrap_or_default();
        let has_digits = before.len() < sample.len();
        let mut after = sample.rsplit(char::is_numeric).next().filter(|_| has_digits).unwrap_or_default().to_owned();
        if let Some(width) = self.unit_display {
            after += &units::suffix(locale, &self.unit, width, compact.is_none() && shown.absolute.to_string() == "1")?;
        }
        Ok((before.into(), after, has_digits))
    }

    fn currency_sample(&self, locale: &Locale, shown: &Decimal, exponent: Option<i16>) -> Answer<String> {
        let (prefs, code) = (locale.into(), currency(&self.currency)?);
        let mut options = CurrencyFormatterOptions::default();
        if self.currency_sign == "accounting" {
            options.usage = CurrencyUsage::Accounting;
        }
        let mut sample = Decimal::from(2).with_sign(shown.sign);
        sample
            .absolute
            .multiply_pow10(exponent.map_or(0, |exponent| exponent.saturating_add(shown.nonzero_magnitude_start())));
        macro_rules! by {
            ($constructor:ident) => {
                CurrencyFormatter::$constructor(prefs, code, options)?.format_fixed_decimal(&sample).to_string()
            };
        }
        Ok(match (self.currency_display.as_str(), exponent) {
            ("symbol", None) => by!(try_new_symbol),
            ("narrowSymbol", None) => by!(try_new_symbol_narrow),
            ("code", None) => by!(try_new_code),
            ("symbol", Some(_)) => by!(try_new_compact_symbol),
            ("narrowSymbol", Some(_)) => by!(try_new_compact_symbol_narrow),
            ("code", Some(_)) => by!(try_new_compact_code),
            // The name's plural form follows the digits that its formatter would show.
            (_, None)
                if usize::from(shown.magnitude_range().start().unsigned_abs()) == currency_digits(&self.currency)? =>
            {
                CurrencyFormatter::try_new_name(prefs, code)?.format_fixed_decimal(shown).to_string()
            }
            _ => return Err(unsupported("a currency's name with other digits than its own")),
        })
    }

    fn push_affix(&self, parts: &mut Parts, affix: &str, is_compact: bool) {
        let is_filler = |c: char| c.is_whitespace() || matches!(c, '(' | ')' | '\u{200E}' | '\u{200F}' | '\u{61C}');
        let word = match self.style.as_str() {
            "currency" => "currency",
            "unit" => "unit",
            "percent" => "percentSign",
            _ if is_compact => "compact",
            _ => "literal",
        };
        for (at, c) in affix.char_indices() {
            let within_word =
                parts.parts.last().is_some_and(|last| last.r#type == word) && !affix[at..].chars().all(is_filler);
            let kind = match c {
                '-' | '\u{2212}' if self.style != "unit" || !within_word => "minusSign",
                '+' => "plusSign",
                c if is_filler(c) && !within_word => "literal",
                _ => word,
            };
            parts.push(kind, c.encode_utf8(&mut [0; 4]));
        }
    }
}
