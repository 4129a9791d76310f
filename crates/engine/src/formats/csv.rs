//! `CSV.parse` and `CSV.stringify`.

use std::{collections::HashSet, io::Read};

use cellhost_frames::text::quote;
use csv::{ReaderBuilder, StringRecord, WriterBuilder};
use rquickjs::{Array, Atom, Ctx, Object, Result, Value, object::Property};

use super::syntax_error;
use crate::{
    define::define,
    slips::{self, Origin},
    values::{lossy, string},
};

/// It is read after the text. The crate lets an open quote run to the end, and this is then no row of its own.
const LAST_ROW: &str = "\n\0";

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "parseCsv", parse)?;
    define(host, "writeCsv", write)
}

fn parse<'js>(ctx: Ctx<'js>, text: rquickjs::String<'js>, has_header: bool, delimiter: u8) -> Result<Array<'js>> {
    let text = lossy(&text)?;
    let invalid = |problem| syntax_error(&ctx, format!("CSV.parse: {problem}"));
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    let mut reader = builder.from_reader(text.as_bytes().chain(LAST_ROW.as_bytes()));
    let (rows, mut record, mut columns) = (Array::new(ctx.clone())?, StringRecord::new(), None);
    let mut count = 0;
    while reader.read_record(&mut record).map_err(|error| invalid(error.to_string()))? {
        let line = || line_of(&text, &record);
        if reader.position().byte() > text.len() as u64 + 1 {
            if record.as_slice() == &LAST_ROW[1..] {
                break;
            }
            return Err(invalid(format!("a quote in the row at line {} is never closed", line())));
        }
        // Spreadsheets save their unused rows as delimiters alone.
        if record.iter().all(|field| field.trim().is_empty())
            && (record.as_slice() != "" || record.len() > 1 && has_header)
        {
            continue;
        }
        let row = match &columns {
            None if has_header => {
                columns = Some(columns_of(&ctx, &record)?);
                continue;
            }
            None => record
                .iter()
                .map(|field| string(&ctx, field))
                .collect::<Result<Vec<_>>>()
                .and_then(|fields| rquickjs::IntoJs::into_js(fields, &ctx))?,
            Some(columns) if columns.len() == record.len() => row_of(&ctx, columns, &record)?,
            Some(columns) => {
                let (line, found, wanted) = (line(), record.len(), columns.len());
                return Err(invalid(format!(
                    "the row at line {line} has {found} fields, but the header has {wanted}. \
                     With {{ header: false }}, rows are arrays of any length"
                )));
            }
        };
        rows.set(count, row)?;
        count += 1;
    }
    slips::learn(Origin::Csv, &rows);
    Ok(rows)
}

/// The crate's position is that of the previous row's end.
fn line_of(text: &str, record: &StringRecord) -> usize {
    let start = record.position().map_or(0, |position| position.byte() as usize).min(text.len());
    let (before, after) = text.as_bytes().split_at(start);
    let blank = after.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    1 + before.iter().chain(blank).filter(|byte| **byte == b'\n').count()
}

/// A column's key, and whether it has a name.
type Column<'js> = (Atom<'js>, bool);

fn columns_of<'js>(ctx: &Ctx<'js>, header: &StringRecord) -> Result<Vec<Column<'js>>> {
    let mut seen = HashSet::new();
    let names = header.iter().map(str::trim);
    if let Some(name) = names.clone().find(|name| !name.is_empty() && !seen.insert(*name)) {
        let problem =
            format!("CSV.parse: two columns are named {}. With {{ header: false }}, rows are arrays", quote(name));
        return Err(syntax_error(ctx, problem));
    }
    let key = |index: usize, name: &str| {
        if name.is_empty() && index > 0 { format!("column{}", index + 1) } else { name.into() }
    };
    names
        .enumerate()
        .map(|(index, name)| Ok((Atom::from_str(ctx.clone(), &key(index, name))?, !name.is_empty())))
        .collect()
}

fn row_of<'js>(ctx: &Ctx<'js>, columns: &[Column<'js>], record: &StringRecord) -> Result<Value<'js>> {
    let row = Object::new(ctx.clone())?;
    for ((key, is_named), field) in columns.iter().zip(record) {
        // Spreadsheets save their unused columns too.
        if *is_named || !field.is_empty() {
            row.prop(key.clone(), Property::from(string(ctx, field)?).writable().enumerable().configurable())?;
        }
    }
    Ok(row.into_value())
}

fn write<'js>(ctx: Ctx<'js>, rows: Array<'js>, delimiter: u8) -> Result<Value<'js>> {
    let mut text = Vec::new();
    let mut writer = WriterBuilder::new().flexible(true).delimiter(delimiter).from_writer(&mut text);
    for row in rows.iter::<Vec<rquickjs::String<'js>>>() {
        let fields = row?.iter().map(lossy).collect::<Result<Vec<_>>>()?;
        writer.write_record(fields).map_err(std::io::Error::from)?;
    }
    drop(writer);
    string(&ctx, &String::from_utf8(text)?)
}
