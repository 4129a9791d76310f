//! Collation, segmentation and case. These take strings directly, since sorting calls them so often.

use std::cell::RefCell;

use icu::{
    casemap::CaseMapper,
    collator::{
        Collator, CollatorBorrowed,
        options::{AlternateHandling, CaseLevel, CollatorOptions, Strength},
    },
    locale::Locale,
    segmenter::{GraphemeClusterSegmenter, SentenceSegmenter, WordSegmenter},
};
use rquickjs::{Ctx, Object, Result};
use serde::Deserialize;

use super::answer::Answer;
use crate::{define::define, values::lossy};

thread_local! {
    /// The latest collator, and the options that it was made of.
    static COLLATOR: RefCell<Option<(String, CollatorBorrowed<'static>)>> = const { RefCell::new(None) };
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Collation {
    locale: String,
    sensitivity: String,
    ignore_punctuation: bool,
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "selectCollator", select_collator)?;
    define(host, "compare", compare)?;
    define(host, "segment", segment)?;
    define(host, "changeCase", change_case)
}

/// Chooses the collator that `compare` uses.
fn select_collator(ctx: Ctx<'_>, options: String) -> Result<()> {
    if COLLATOR.with_borrow(|latest| latest.as_ref().is_none_or(|(made_of, _)| *made_of != options)) {
        let collator = collator(&options).map_err(|unfit| unfit.throw(&ctx))?;
        COLLATOR.set(Some((options, collator)));
    }
    Ok(())
}

fn compare<'js>(left: rquickjs::String<'js>, right: rquickjs::String<'js>) -> Result<i32> {
    let (left, right) = (left.to_cstring()?, right.to_cstring()?);
    COLLATOR.with_borrow(|latest| {
        let (_, collator) = latest.as_ref().ok_or(rquickjs::Error::Unknown)?;
        Ok(collator.compare_utf8(left.as_bytes(), right.as_bytes()) as i32)
    })
}

fn collator(options: &str) -> Answer<CollatorBorrowed<'static>> {
    let Collation { locale, sensitivity, ignore_punctuation } = serde_json::from_str(options)?;
    let mut options = CollatorOptions::default();
    options.strength = Some(match sensitivity.as_str() {
        "base" | "case" => Strength::Primary,
        "accent" => Strength::Secondary,
        _ => Strength::Tertiary,
    });
    options.case_level = (sensitivity == "case").then_some(CaseLevel::On);
    options.alternate_handling = ignore_punctuation.then_some(AlternateHandling::Shifted);
    Ok(Collator::try_new((&locale.parse::<Locale>()?).into(), options)?)
}

/// Where each segment ends, in UTF-16 units. The end of a word-like one is negated.
fn segment(text: rquickjs::String<'_>, granularity: String) -> Result<Vec<i32>> {
    let units: Vec<_> = lossy(&text)?.encode_utf16().collect();
    let end = |end: usize| end as i32;
    let mut ends: Vec<_> = match granularity.as_str() {
        "word" => WordSegmenter::new_dictionary(Default::default())
            .segment_utf16(&units)
            .iter_with_word_type()
            .map(|(at, kind)| if kind.is_word_like() { -end(at) } else { end(at) })
            .collect(),
        "sentence" => SentenceSegmenter::new(Default::default()).segment_utf16(&units).map(end).collect(),
        _ => GraphemeClusterSegmenter::new().segment_utf16(&units).map(end).collect(),
    };
    ends.retain(|&end| end != 0);
    Ok(ends)
}

fn change_case(text: rquickjs::String<'_>, locale: String, upper: bool) -> Result<String> {
    let (text, language, mapper) = (lossy(&text)?, locale.parse().unwrap_or(Locale::UNKNOWN).id, CaseMapper::new());
    Ok(if upper { mapper.uppercase_to_string(&text, &language) } else { mapper.lowercase_to_string(&text, &language) }
        .into_owned())
}
