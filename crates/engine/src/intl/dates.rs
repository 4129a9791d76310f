//! `Intl.DateTimeFormat`.
//!
//! ICU4X offers a few lengths for each set of fields, where JavaScript gives each field a width of its
//! own. So this takes the nearest of ICU4X's patterns and then sets the widths, much as ICU does.

use icu::{
    calendar::Gregorian,
    datetime::{
        FixedCalendarDateTimeFormatter,
        fieldsets::{
            builder::{DateFields, FieldSetBuilder, ZoneStyle},
            enums::CompositeFieldSet,
        },
        options::{Length, SubsecondDigits, TimePrecision, YearStyle},
        pattern::{DateTimePattern, FixedCalendarDateTimeNames},
    },
    locale::Locale,
    time::{
        TimeZone, TimeZoneInfo, ZonedDateTime,
        zone::{UtcOffset, ZoneNameTimestamp, models::AtTime},
    },
};
use serde::Deserialize;
use writeable::TryWriteable;

use super::{
    answer::{Answer, Parts, unsupported},
    date_pattern::Pattern,
};

/// A time in 2024, for which no pattern adds an era or a century of its own accord.
const ORDINARY_TIME: f64 = 1_710_000_000_000.0;

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
enum Form {
    Numeric,
    #[serde(rename = "2-digit")]
    TwoDigit,
    Narrow,
    Short,
    Medium,
    Long,
    Full,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    locale: String,
    time_zone: String,
    hour_cycle: Option<String>,
    weekday: Option<Form>,
    era: Option<Form>,
    year: Option<Form>,
    month: Option<Form>,
    day: Option<Form>,
    hour: Option<Form>,
    minute: Option<Form>,
    second: Option<Form>,
    fractional_second_digits: Option<u8>,
    time_zone_name: Option<String>,
    date_style: Option<Form>,
    time_style: Option<Form>,
}

impl Form {
    fn width(self) -> usize {
        match self {
            Self::Numeric => 1,
            Self::TwoDigit => 2,
            Self::Short | Self::Medium => 3,
            Self::Long | Self::Full => 4,
            Self::Narrow => 5,
        }
    }
}

impl Options {
    pub(super) fn format(&self, time: f64) -> Answer<Parts> {
        let mut pattern = self.pattern()?;
        let moment = self.moment(time)?;
        // ICU4X has no hour that runs from 1 to 24.
        let is_24 = pattern.fields("k").map(|(letter, _)| *letter = 'H').count() > 0 && moment.time.hour.number() == 0;
        let pattern: DateTimePattern = pattern.to_string().parse()?;
        let mut names = FixedCalendarDateTimeNames::<Gregorian, CompositeFieldSet>::try_new((&self.locale()?).into())?;
        let mut parts = Parts::default();
        let written = names.include_for_pattern(&pattern)?.format(&moment).try_write_to_parts(&mut parts)?;
        written.map_err(|error| unsupported(format_args!("this date format ({error:?})")))?;
        let is_greenwich =
            GREENWICH_ZONES.contains(&self.time_zone.as_str()) && self.time_zone_name.as_deref() != Some("shortOffset");
        for part in &mut parts.parts {
            match (part.r#type, part.value.as_str()) {
                ("hour", _) if is_24 => part.value = "24".into(),
                ("timeZoneName", "GMT+0") if is_greenwich => part.value = "GMT".into(),
                ("timeZoneName", "TU") => part.value = "UTC".into(),
                _ => {}
            }
        }
        Ok(parts)
    }

    fn locale(&self) -> Answer<Locale> {
        let mut locale: Locale = self.locale.parse()?;
        if let Some(cycle) = &self.hour_cycle {
            let cycle = if cycle == "h24" { "h23" } else { cycle };
            locale.extensions.unicode.keywords.set("hc".parse()?, cycle.parse()?);
        }
        Ok(locale)
    }

    fn moment(&self, time: f64) -> Answer<ZonedDateTime<Gregorian, TimeZoneInfo<AtTime>>> {
        let millis = time as i64;
        let (id, offset) = match self.time_zone.parse::<UtcOffset>() {
            Ok(offset) => (TimeZone::UNKNOWN, offset),
            Err(_) => {
                let instant = jiff::Timestamp::from_millisecond(millis);
                let instant = instant.unwrap_or(if millis < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX });
                let seconds = jiff::tz::db().get(&self.time_zone)?.to_offset(instant).seconds();
                (
                    TimeZone::from_iana_id(&self.time_zone),
                    UtcOffset::try_from_seconds(seconds).map_err(|_| unsupported("this offset"))?,
                )
            }
        };
        let local = ZonedDateTime::from_epoch_milliseconds_and_utc_offset(millis, offset);
        let zone =
            id.with_offset(Some(offset)).with_zone_name_timestamp(ZoneNameTimestamp::from_epoch_seconds(millis / 1000));
        Ok(ZonedDateTime { date: local.date.to_calendar(Gregorian), time: local.time, zone })
    }

    pub(super) fn pattern(&self) -> Answer<Pattern> {
        let mut pattern = match (self.hour, self.minute, self.second) {
            (None, minute, second) if minute.or(second).is_some() => self.pattern_without_hours()?,
            _ => self.nearest_pattern(self.field_set()?)?,
        };
        for (letters, form) in [("G", self.era), ("Ec", self.weekday), ("y", self.year)] {
            form.inspect(|form| pattern.set_width(letters, |_| form.width()));
        }
        let numeric_month = self.month.is_none_or(|month| month.width() <= 2);
        let [pads_month, pads_day] = if numeric_month { numeric_padding(&self.locale()?) } else { [false; 2] };
        for (letters, form, padded) in [("ML", self.month, pads_month), ("d", self.day, pads_day)] {
            match form {
                Some(Form::Numeric) => {
                    pattern.set_width(letters, |width| if !padded && width == 2 { 1 } else { width })
                }
                // Where a language numbers its months, a name is not to be had.
                Some(form) => pattern
                    .set_width(letters, |width| if (width > 2) == (form.width() > 2) { form.width() } else { width }),
                None => {}
            }
        }
        // ICU leaves a numeric hour as the locale has it only if the request is exactly one of its own.
        let padded_minutes = [self.minute, self.second].contains(&Some(Form::TwoDigit));
        let exact = self.weekday.is_some() || self.time_zone_name.is_some() == padded_minutes;
        if let Some(hour) = self.hour.filter(|&hour| hour == Form::TwoDigit || (!exact && self.hour_cycle.is_none())) {
            pattern.set_width("hHK", |_| hour.width());
        }
        if self.hour_cycle.as_deref() == Some("h24") {
            pattern.fields("H").for_each(|(letter, _)| *letter = 'k');
        }
        Ok(pattern)
    }

    fn pattern_without_hours(&self) -> Answer<Pattern> {
        if self.date_fields()?.is_some() || self.time_zone_name.is_some() {
            return Err(unsupported("a date with minutes or seconds but no hour"));
        }
        let fraction =
            self.fractional_second_digits.map(|digits| format!(".{}", "S".repeat(digits.into()))).unwrap_or_default();
        Ok(Pattern::parse(&match (self.minute, self.second) {
            (Some(_), Some(_)) => format!("mm:ss{fraction}"),
            (None, _) => format!("s{fraction}"),
            (_, None) => "m".into(),
        }))
    }

    fn nearest_pattern(&self, fields: FieldSetBuilder) -> Answer<Pattern> {
        let fields = fields.build_composite().map_err(|_| unsupported("this combination of date and time fields"))?;
        let formatter = FixedCalendarDateTimeFormatter::<Gregorian, _>::try_new((&self.locale()?).into(), fields)?;
        let (pattern, id) =
            (formatter.format(&self.moment(ORDINARY_TIME)?).pattern().to_string(), self.locale()?.id.to_string());
        let applies = |locale: &str| id == locale || id.strip_prefix(locale).is_some_and(|rest| rest.starts_with('-'));
        let older = OLDER_PATTERNS.iter().filter(|(locale, ..)| applies(locale));
        Ok(Pattern::parse(&older.fold(pattern, |pattern, (_, newer, older)| pattern.replace(newer, older))))
    }

    fn field_set(&self) -> Answer<FieldSetBuilder> {
        let mut fields = FieldSetBuilder::new();
        fields.date_fields = self.date_fields()?;
        fields.time_precision = self.time_precision()?;
        fields.zone_style = match (self.time_zone_name.as_deref(), self.time_style) {
            (Some("long"), _) | (_, Some(Form::Full)) => Some(ZoneStyle::SpecificLong),
            (Some("short"), _) | (_, Some(Form::Long)) => Some(ZoneStyle::SpecificShort),
            (Some("longOffset"), _) => Some(ZoneStyle::LocalizedOffsetLong),
            (Some("shortOffset"), _) => Some(ZoneStyle::LocalizedOffsetShort),
            (Some("longGeneric"), _) => Some(ZoneStyle::GenericLong),
            (Some(_), _) => Some(ZoneStyle::GenericShort),
            (None, _) => None,
        };
        fields.year_style = self.year.map(|_| if self.era.is_some() { YearStyle::WithEra } else { YearStyle::Full });
        fields.length = Some(match (self.date_style, self.month) {
            (Some(Form::Full | Form::Long), _) | (_, Some(Form::Long)) => Length::Long,
            (Some(Form::Medium), _) => Length::Medium,
            (_, Some(Form::Short | Form::Narrow)) if self.medium_names_the_month()? => Length::Medium,
            (_, Some(Form::Short | Form::Narrow)) => Length::Long,
            _ => Length::Short,
        });
        // A zone by itself has no length.
        fields.length.take_if(|_| fields.date_fields.is_none() && fields.time_precision.is_none());
        Ok(fields)
    }

    fn medium_names_the_month(&self) -> Answer<bool> {
        let mut fields = FieldSetBuilder::new();
        (fields.date_fields, fields.length) = (Some(DateFields::YMD), Some(Length::Medium));
        Ok(self.nearest_pattern(fields)?.fields("ML").any(|(_, width)| *width > 2))
    }

    fn date_fields(&self) -> Answer<Option<DateFields>> {
        if let Some(style) = self.date_style {
            return Ok(Some(if style == Form::Full { DateFields::YMDE } else { DateFields::YMD }));
        }
        Ok(Some(match [self.year, self.month, self.day, self.weekday].map(|field| field.is_some()) {
            [false, ..] if self.era.is_some() => return Err(unsupported("an era without a year")),
            [false, false, false, false] => return Ok(None),
            [true, true, true, true] => DateFields::YMDE,
            [true, true, true, false] => DateFields::YMD,
            [true, true, false, false] => DateFields::YM,
            [true, false, false, false] => DateFields::Y,
            [false, true, true, true] => DateFields::MDE,
            [false, true, true, false] => DateFields::MD,
            [false, true, false, false] => DateFields::M,
            [false, false, true, true] => DateFields::DE,
            [false, false, true, false] => DateFields::D,
            [false, false, false, true] => DateFields::E,
            _ => return Err(unsupported("this combination of date fields")),
        }))
    }

    fn time_precision(&self) -> Answer<Option<TimePrecision>> {
        if let Some(style) = self.time_style {
            return Ok(Some(if style == Form::Short { TimePrecision::Minute } else { TimePrecision::Second }));
        }
        let fraction = self.fractional_second_digits.and_then(SubsecondDigits::try_from_int);
        Ok(Some(match (self.hour.is_some(), self.minute.is_some(), self.second.is_some(), fraction) {
            (false, false, false, None) => return Ok(None),
            (true, false, false, None) => TimePrecision::Hour,
            (true, true, false, None) => TimePrecision::Minute,
            (true, true, true, None) => TimePrecision::Second,
            (true, true, true, Some(digits)) => TimePrecision::Subsecond(digits),
            _ => return Err(unsupported("this combination of time fields")),
        }))
    }
}

/// Whether a locale's plain numeric date pads the month and the day, where that is less than its short
/// style does. ICU4X keeps only the latter.
fn numeric_padding(locale: &Locale) -> [bool; 2] {
    match (locale.id.language.as_str(), locale.id.region.as_ref().map(|region| region.as_str())) {
        ("da" | "de" | "et" | "id" | "ja" | "nb" | "nl" | "no" | "cs" | "sl" | "vi", _) | ("en", Some("IE" | "IN")) => {
            [false, false]
        }
        ("bg" | "lv" | "pl", _) | ("en", Some("NZ")) => [true, false],
        _ => [true, true],
    }
}

/// ICU4X has a later CLDR than Codex's V8. These undo its changes to everyday dates in common locales.
const OLDER_PATTERNS: [(&str, &str, &str); 3] =
    [("en-CA", "yy-M-d", "y-MM-dd"), ("es", "HH:mm", "H:mm"), ("ko", "y/M/d", "y. M. d.")];

/// These zones' winter time has had the name "GMT" in English, which ICU4X spells "GMT+0".
const GREENWICH_ZONES: [&str; 5] =
    ["Africa/Abidjan", "Africa/Accra", "Atlantic/Reykjavik", "Europe/Dublin", "Europe/London"];
