//! What `slips` has seen of the running script.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    rc::Rc,
};

use crate::source::Facts;

#[derive(Default)]
pub struct Slips {
    pub garbled: Excerpts,
    /// The kind of the values from each origin.
    pub kinds: Vec<(Origin, u32)>,
    pub facts: Option<Rc<Facts>>,
    pub notes: Vec<String>,
    /// Text from outside has the word, so to print it need not be a slip.
    pub has_read_nan: bool,
    pub has_printed_nan: bool,
    pub doubts: Vec<(Doubt, Operand, Operand)>,
    pub unread: Vec<Unread>,
    pub pages: Pages,
    /// Why a call was not sent, until the script prints such a reason.
    pub unseen_refusal: Option<String>,
    /// The source splits lines at commas, with no thought for quotes.
    pub splits_csv: bool,
    /// The source matches tags with a regular expression, with no thought for entities.
    pub matches_markup: bool,
}

/// The marks of an `HttpHead`.
#[derive(Default)]
pub struct Pages {
    pub asked: HashSet<u64>,
    /// For each next page that no call has asked for: its tool and its marks.
    pub unread: Vec<(usize, Vec<u64>)>,
}

/// `JSDoubt` in the patches, which has an example of each.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(dead_code, reason = "the engine makes them")]
pub enum Doubt {
    JoinedNumbers,
    EqualButForType,
    EqualDates,
    OrderOfText,
    NoOrder,
    SortedAsText,
    Comparator,
    KeysOfCollection,
    ItemInArray,
    FieldOfText,
    GroupedDigits,
    SecondsAsDate,
    BigIntAndNumber,
    BigIntRatio,
    ReplacedOnce,
}

pub struct Operand {
    /// As a script would write it.
    pub shown: String,
    pub text: String,
}

impl Operand {
    pub fn is_text(&self) -> bool {
        self.shown.starts_with('"')
    }
}

/// A field of a tool's result that a script should look at.
#[derive(PartialEq)]
pub struct Unread {
    pub tool: usize,
    pub field: String,
    pub signal: Signal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    MorePages,
    Failure,
}

/// Where values from outside have come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Result(usize),
    McpResult(usize),
    /// The JSON in the text of that tool's result.
    Text(usize),
    Csv,
    /// The store or YAML, where a field is often absent on purpose.
    Other,
}

impl Origin {
    pub fn tool(self) -> Option<usize> {
        match self {
            Self::Result(tool) | Self::McpResult(tool) | Self::Text(tool) => Some(tool),
            Self::Csv | Self::Other => None,
        }
    }
}

/// What a garbled string was made of.
#[derive(Clone, PartialEq)]
pub enum Cause {
    NaN,
    Object,
    /// The name is empty if it was computed.
    Field(Rc<str>),
}

/// An excerpt is the word with the text around it.
#[derive(Default)]
pub struct Excerpts {
    pub causes: HashMap<Rc<str>, Cause>,
    pub latest: VecDeque<Rc<str>>,
}
