//! Prints rows in columns.

use std::io::{self, Write};

pub fn print<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let shown = |text: String| if text.is_empty() { "-".into() } else { cellhost_frames::text::visible(&text) };
    let rows: Vec<_> =
        [header.map(String::from)].into_iter().chain(rows.into_iter().map(|row| row.map(shown))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default());
    let mut stdout = io::stdout().lock();
    for row in rows {
        // The last column may be very wide, and needs no padding.
        let padded = row.iter().zip(widths).take(N - 1).map(|(text, width)| format!("{text:width$}  "));
        writeln!(stdout, "{}{}", padded.collect::<String>(), row[N - 1])?;
    }
    Ok(())
}
