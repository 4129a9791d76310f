//! What the formatters share: their error, their widths and their output.

use std::fmt::{self, Write};

use rquickjs::{Ctx, Exception};
use serde::{Deserialize, Serialize};
use writeable::{Part, PartsWrite};

/// Becomes a `RangeError` with this text.
#[derive(Debug)]
pub struct Unfit(pub String);

impl<E: std::error::Error> From<E> for Unfit {
    fn from(error: E) -> Self {
        unsupported(format_args!("this request ({error})"))
    }
}

impl Unfit {
    pub fn throw(self, ctx: &Ctx<'_>) -> rquickjs::Error {
        Exception::throw_range(ctx, &self.0)
    }
}

pub fn unsupported(what: impl fmt::Display) -> Unfit {
    Unfit(format!("{what} is not supported by this host's Intl"))
}

pub type Answer<T> = std::result::Result<T, Unfit>;

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub enum Width {
    Long,
    Short,
    Narrow,
}

/// What `formatToParts` returns.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Parts {
    pub parts: Vec<Piece>,
    /// The type of the text that is being written.
    #[serde(skip)]
    current: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Piece {
    pub r#type: &'static str,
    pub value: String,
}

impl Parts {
    pub fn push(&mut self, kind: &'static str, text: &str) {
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
