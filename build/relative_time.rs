//! Packs ICU4X's data for `Intl.RelativeTimeFormat` into one blob.
//!
//! Compiled in as it comes, it is 290 KiB of pointers, which every start of the program has to relocate.

// The data crates' macros name it.
extern crate alloc;

use std::{error::Error, fs::File, path::Path};

use icu_decimal::provider::{DecimalDigitsV1, DecimalSymbolsV1};
use icu_experimental::relativetime::provider as relative;
use icu_plurals::provider::PluralsCardinalV1;
use icu_provider::{
    IterableDataProvider,
    dynutil::UpcastDataPayload,
    export::{DataExporter, ExportMarker},
    prelude::*,
};
use icu_provider_blob::export::BlobExporter;

/// Unlike the crates' own providers, it can list what it has.
struct Source;

/// The path by which the data crates' macros name their types.
mod icu {
    pub use icu_decimal as decimal;
    pub use icu_experimental as experimental;
    pub use icu_plurals as plurals;
}

icu_experimental_data::make_provider!(Source);

macro_rules! markers {
    ($($marker:ty => $data:ident::$provide:ident),* $(,)?) => {
        $(const _: () = { use $data::*; $provide!(Source, ITER); };)*

        fn export_all(exporter: &BlobExporter<'_>) -> Result<(), DataError> {
            $(export::<$marker>(exporter)?;)*
            Ok(())
        }
    };
}

markers![
    DecimalDigitsV1 => icu_decimal_data::impl_decimal_digits_v1,
    DecimalSymbolsV1 => icu_decimal_data::impl_decimal_symbols_v1,
    PluralsCardinalV1 => icu_plurals_data::impl_plurals_cardinal_v1,
    relative::DatetimeRelativeSecondLongV1 => icu_experimental_data::impl_datetime_relative_second_long_v1,
    relative::DatetimeRelativeSecondShortV1 => icu_experimental_data::impl_datetime_relative_second_short_v1,
    relative::DatetimeRelativeSecondNarrowV1 => icu_experimental_data::impl_datetime_relative_second_narrow_v1,
    relative::DatetimeRelativeMinuteLongV1 => icu_experimental_data::impl_datetime_relative_minute_long_v1,
    relative::DatetimeRelativeMinuteShortV1 => icu_experimental_data::impl_datetime_relative_minute_short_v1,
    relative::DatetimeRelativeMinuteNarrowV1 => icu_experimental_data::impl_datetime_relative_minute_narrow_v1,
    relative::DatetimeRelativeHourLongV1 => icu_experimental_data::impl_datetime_relative_hour_long_v1,
    relative::DatetimeRelativeHourShortV1 => icu_experimental_data::impl_datetime_relative_hour_short_v1,
    relative::DatetimeRelativeHourNarrowV1 => icu_experimental_data::impl_datetime_relative_hour_narrow_v1,
    relative::DatetimeRelativeDayLongV1 => icu_experimental_data::impl_datetime_relative_day_long_v1,
    relative::DatetimeRelativeDayShortV1 => icu_experimental_data::impl_datetime_relative_day_short_v1,
    relative::DatetimeRelativeDayNarrowV1 => icu_experimental_data::impl_datetime_relative_day_narrow_v1,
    relative::DatetimeRelativeWeekLongV1 => icu_experimental_data::impl_datetime_relative_week_long_v1,
    relative::DatetimeRelativeWeekShortV1 => icu_experimental_data::impl_datetime_relative_week_short_v1,
    relative::DatetimeRelativeWeekNarrowV1 => icu_experimental_data::impl_datetime_relative_week_narrow_v1,
    relative::DatetimeRelativeMonthLongV1 => icu_experimental_data::impl_datetime_relative_month_long_v1,
    relative::DatetimeRelativeMonthShortV1 => icu_experimental_data::impl_datetime_relative_month_short_v1,
    relative::DatetimeRelativeMonthNarrowV1 => icu_experimental_data::impl_datetime_relative_month_narrow_v1,
    relative::DatetimeRelativeQuarterLongV1 => icu_experimental_data::impl_datetime_relative_quarter_long_v1,
    relative::DatetimeRelativeQuarterShortV1 => icu_experimental_data::impl_datetime_relative_quarter_short_v1,
    relative::DatetimeRelativeQuarterNarrowV1 => icu_experimental_data::impl_datetime_relative_quarter_narrow_v1,
    relative::DatetimeRelativeYearLongV1 => icu_experimental_data::impl_datetime_relative_year_long_v1,
    relative::DatetimeRelativeYearShortV1 => icu_experimental_data::impl_datetime_relative_year_short_v1,
    relative::DatetimeRelativeYearNarrowV1 => icu_experimental_data::impl_datetime_relative_year_narrow_v1,
];

pub fn pack(out: &Path) -> Result<(), Box<dyn Error>> {
    let mut exporter = BlobExporter::new_with_sink(Box::new(File::create(out.join("relative_time.blob"))?));
    export_all(&exporter).and_then(|()| exporter.close()).map(drop).map_err(|error| error.to_string().into())
}

fn export<M: DataMarker>(exporter: &BlobExporter<'_>) -> Result<(), DataError>
where
    Source: IterableDataProvider<M>,
    ExportMarker: UpcastDataPayload<M>,
{
    for id in IterableDataProvider::<M>::iter_ids(&Source)? {
        let response: DataResponse<M> = Source.load(DataRequest { id: id.as_borrowed(), ..Default::default() })?;
        exporter.put_payload(M::INFO, id.as_borrowed(), &ExportMarker::upcast(response.payload))?;
    }
    exporter.flush(M::INFO, Default::default())
}
