//! The names of units in American English. ICU4X has none for bytes, speeds or temperatures.

use icu::locale::Locale;

use super::answer::{Answer, Width, unsupported};

/// The unit; what follows a number in the short form, singular and plural; and in the narrow form.
const UNITS: [(&str, &str, &str, &str); 40] = [
    ("bit", " bit", " bit", "bit"),
    ("byte", " byte", " byte", "B"),
    ("kilobit", " kb", " kb", "kb"),
    ("kilobyte", " kB", " kB", "kB"),
    ("megabit", " Mb", " Mb", "Mb"),
    ("megabyte", " MB", " MB", "MB"),
    ("gigabit", " Gb", " Gb", "Gb"),
    ("gigabyte", " GB", " GB", "GB"),
    ("terabit", " Tb", " Tb", "Tb"),
    ("terabyte", " TB", " TB", "TB"),
    ("petabyte", " PB", " PB", "PB"),
    ("nanosecond", " ns", " ns", "ns"),
    ("microsecond", " μs", " μs", "μs"),
    ("millisecond", " ms", " ms", "ms"),
    ("second", " sec", " sec", "s"),
    ("minute", " min", " min", "m"),
    ("hour", " hr", " hr", "h"),
    ("day", " day", " days", "d"),
    ("week", " wk", " wks", "w"),
    ("month", " mth", " mths", "m"),
    ("year", " yr", " yrs", "y"),
    ("millimeter", " mm", " mm", "mm"),
    ("centimeter", " cm", " cm", "cm"),
    ("meter", " m", " m", "m"),
    ("kilometer", " km", " km", "km"),
    ("inch", " in", " in", "″"),
    ("foot", " ft", " ft", "′"),
    ("yard", " yd", " yd", "yd"),
    ("mile", " mi", " mi", "mi"),
    ("gram", " g", " g", "g"),
    ("kilogram", " kg", " kg", "kg"),
    ("ounce", " oz", " oz", "oz"),
    ("pound", " lb", " lb", "#"),
    ("milliliter", " mL", " mL", "mL"),
    ("liter", " L", " L", "L"),
    ("gallon", " gal", " gal", "gal"),
    ("celsius", "°C", "°C", "°C"),
    ("fahrenheit", "°F", "°F", "°"),
    ("degree", " deg", " deg", "°"),
    ("percent", "%", "%", "%"),
];

/// What follows the number, with its space.
pub fn suffix(locale: &Locale, unit: &str, width: Width, singular: bool) -> Answer<String> {
    if !matches!(locale.id.to_string().as_str(), "en" | "en-US") {
        return Err(unsupported("a unit in another locale than en-US"));
    }
    let (name, per) = unit.split_once("-per-").map_or((unit, None), |(name, per)| (name, Some(per)));
    let known =
        UNITS.iter().find(|(known, ..)| *known == name).filter(|_| matches!(per, None | Some("second" | "hour")));
    let &(_, short_one, short_many, narrow) = known.ok_or_else(|| unsupported(format_args!("the unit {unit}")))?;
    let suffix = match width {
        Width::Long => format!(" {}", long_name(name, singular)),
        _ if unit == "mile-per-hour" => return Ok(if width == Width::Short { " mph" } else { "mph" }.into()),
        Width::Short => if singular { short_one } else { short_many }.into(),
        Width::Narrow => narrow.into(),
    };
    Ok(match per {
        None => suffix,
        Some(per) if width == Width::Long => format!("{suffix} per {per}"),
        Some(per) => format!("{suffix}/{}", &per[..1]),
    })
}

fn long_name(name: &str, singular: bool) -> String {
    let plural = if singular { "" } else { "s" };
    match name {
        "celsius" => format!("degree{plural} Celsius"),
        "fahrenheit" => format!("degree{plural} Fahrenheit"),
        "percent" => name.into(),
        "foot" if !singular => "feet".into(),
        "inch" if !singular => "inches".into(),
        _ => format!("{name}{plural}"),
    }
}
