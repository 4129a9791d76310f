//! `Date.parse` with V8's answers: strict ISO 8601 as far as it goes, then a lenient reading of the rest.

use std::iter::Peekable;

use rquickjs::Object;

use crate::{define::define, values::lossy};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const ZONES: [(&str, i64); 12] = [
    ("z", 0),
    ("ut", 0),
    ("utc", 0),
    ("gmt", 0),
    ("edt", -4),
    ("est", -5),
    ("cdt", -5),
    ("cst", -6),
    ("mdt", -6),
    ("mst", -7),
    ("pdt", -7),
    ("pst", -8),
];

pub fn install(host: &Object<'_>) -> rquickjs::Result<()> {
    define(host, "parseDate", |text: rquickjs::String<'_>| lossy(&text).map(|text| parse(&text)))
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Digits(&'a str),
    Word(&'a str),
    Space,
    /// Any other character, or a comment in parentheses as `(`.
    Mark(char),
}

fn next_token<'a>(rest: &mut &'a str) -> Option<Token<'a>> {
    let is_letter = |c: char| c >= 'A' && !c.is_whitespace();
    let first = rest.chars().next()?;
    let mut depth = 0;
    let length = match first {
        '0'..='9' => rest.find(|c: char| !c.is_ascii_digit()),
        '(' => rest.find(|c| {
            let closed = depth == 0 && c != '(';
            depth += i32::from(c == '(') - i32::from(c == ')');
            closed
        }),
        c if is_letter(c) => rest.find(|c| !is_letter(c)),
        c => Some(c.len_utf8()),
    };
    let (text, after) = rest.split_at(length.unwrap_or(rest.len()));
    *rest = after;
    Some(match first {
        '0'..='9' => Token::Digits(text),
        c if c.is_whitespace() => Token::Space,
        c if is_letter(c) => Token::Word(text),
        c => Token::Mark(c),
    })
}

/// Digits beyond the ninth significant one are ignored.
fn value(digits: &str) -> i64 {
    digits.trim_start_matches('0').bytes().take(9).fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'))
}

fn fraction_as_millis(digits: &str) -> i64 {
    value(&format!("{digits:0<3.3}"))
}

struct Parser<'a, T: Iterator<Item = Token<'a>>> {
    tokens: Peekable<T>,
    is_iso: bool,
    date: Vec<i64>,
    named_month: Option<i64>,
    /// Hours, minutes, seconds and milliseconds.
    time: Vec<i64>,
    half_day: Option<i64>,
    /// The sign, the hours and, once they are known, the minutes.
    zone: Option<(i64, i64, Option<i64>)>,
}

/// The year, month, day, milliseconds of the day and, unless it is local time, the offset in minutes.
fn parse(text: &str) -> Option<Vec<i64>> {
    let mut rest = text;
    let tokens = std::iter::from_fn(|| next_token(&mut rest)).peekable();
    let (date, named_month, time, half_day, zone) = Default::default();
    let mut parser = Parser { tokens, is_iso: false, date, named_month, time, half_day, zone };
    if parser.iso_date(text).is_some() {
        if parser.word("t") {
            parser.iso_time()?;
            parser.is_iso = true;
        } else if parser.tokens.peek().is_none() {
            (parser.is_iso, parser.zone) = (true, Some((1, 0, Some(0))));
        }
    }
    parser.lenient()?;
    parser.finish()
}

impl<'a, T: Iterator<Item = Token<'a>>> Parser<'a, T> {
    fn mark(&mut self, mark: char) -> bool {
        self.tokens.next_if_eq(&Token::Mark(mark)).is_some()
    }

    fn word(&mut self, word: &str) -> bool {
        self.tokens.next_if(|token| matches!(token, Token::Word(found) if found.eq_ignore_ascii_case(word))).is_some()
    }

    fn sign(&mut self) -> Option<i64> {
        if self.mark('+') { Some(1) } else { self.mark('-').then_some(-1) }
    }

    fn digits_if(&mut self, wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
        let Token::Digits(digits) = *self.tokens.peek()? else { return None };
        self.tokens.next_if(|_| wanted(digits)).map(|_| digits)
    }

    fn fixed(&mut self, width: usize, range: std::ops::RangeInclusive<i64>) -> Option<i64> {
        self.digits_if(|digits| digits.len() == width && range.contains(&value(digits))).map(value)
    }

    /// What it reads stays read, even if it then gives up.
    fn iso_date(&mut self, text: &str) -> Option<()> {
        let year = match self.sign() {
            Some(sign) => sign * self.fixed(6, i64::from(text.starts_with('-'))..=999_999)?,
            None => self.fixed(4, 0..=9999)?,
        };
        self.date.push(year);
        for most in [12, 31] {
            if !self.mark('-') {
                break;
            }
            let field = self.fixed(2, 1..=most)?;
            self.date.push(field);
        }
        Some(())
    }

    fn iso_time(&mut self) -> Option<()> {
        self.time = vec![self.fixed(2, 0..=24)?, self.mark(':').then(|| self.fixed(2, 0..=59))??];
        if self.mark(':') {
            let seconds = self.fixed(2, 0..=59)?;
            let millis = if self.mark('.') { fraction_as_millis(self.digits_if(|_| true)?) } else { 0 };
            self.time.extend([seconds, millis]);
        }
        if self.word("z") {
            self.zone = Some((1, 0, Some(0)));
        } else if let Some(sign) = self.sign() {
            let (hours, minutes) = match self.fixed(4, 0..=2359) {
                Some(both) => (both / 100, Some(both % 100).filter(|&minutes| minutes < 60)?),
                None => (self.fixed(2, 0..=23)?, self.mark(':').then(|| self.fixed(2, 0..=59))??),
            };
            self.zone = Some((sign, hours, Some(minutes)));
        }
        self.tokens.peek().is_none().then_some(())
    }

    fn lenient(&mut self) -> Option<()> {
        let mut seen_number = !self.date.is_empty();
        while let Some(token) = self.tokens.next() {
            let is_utc = matches!(self.zone, Some((_, 0, Some(0))));
            match token {
                Token::Digits(digits) => {
                    seen_number = true;
                    self.number(value(digits))?;
                }
                Token::Word(word) => self.keyword(&word.to_ascii_lowercase(), seen_number)?,
                Token::Mark(sign @ ('+' | '-')) if is_utc || !self.time.is_empty() => {
                    seen_number = true;
                    self.offset(if sign == '+' { 1 } else { -1 })?;
                }
                Token::Mark('+' | '-' | ')') if seen_number => return None,
                Token::Mark(_) | Token::Space => {}
            }
        }
        Some(())
    }

    fn number(&mut self, number: i64) -> Option<()> {
        let continues_time = number < [0, 60, 60, 1000, 0][self.time.len()];
        if self.mark(':') {
            if self.mark(':') {
                self.time.is_empty().then(|| self.time.extend([number, 0]))?;
            } else {
                (self.time.len() < 4).then(|| self.time.push(number))?;
                self.mark('.');
            }
        } else if self.mark('.') && continues_time {
            let millis = fraction_as_millis(self.digits_if(|_| true)?);
            self.time.extend([number, millis]);
            self.time.resize(4, 0);
        } else if let (Some((_, _, minutes @ None)), ..60) = (&mut self.zone, number) {
            *minutes = Some(number);
        } else if continues_time {
            self.time.push(number);
            self.time.resize(4, 0);
            matches!(self.tokens.peek(), None | Some(Token::Space | Token::Word("z" | "Z") | Token::Mark('+' | '-')))
                .then_some(())?;
        } else {
            (self.date.len() < 3).then(|| self.date.push(number))?;
            self.mark('-');
        }
        Some(())
    }

    fn keyword(&mut self, word: &str, seen_number: bool) -> Option<()> {
        if matches!(word, "am" | "pm") && !self.time.is_empty() {
            self.half_day = Some(if word == "pm" { 12 } else { 0 });
        } else if let Some((month, _)) = (1..).zip(MONTHS).find(|(_, name)| word.starts_with(name)) {
            self.named_month = Some(month);
            self.mark('-');
        } else if let Some(&(_, hours)) = ZONES.iter().find(|&&(name, _)| name == word && seen_number) {
            self.zone = Some((hours.signum(), hours.abs(), Some(0)));
        } else if seen_number || matches!(self.tokens.peek(), Some(Token::Digits(_))) {
            // Other words, such as weekdays, may only lead.
            return None;
        }
        Some(())
    }

    fn offset(&mut self, sign: i64) -> Option<()> {
        let digits = self.digits_if(|_| true).unwrap_or_default();
        let number = value(digits);
        self.zone = Some(match digits.len() {
            _ if self.tokens.peek() == Some(&Token::Mark(':')) => (sign, number, None),
            1 | 2 => (sign, number, Some(0)),
            3 | 4 => (sign, number / 100, Some(number % 100)),
            _ => return None,
        });
        Some(())
    }

    fn finish(self) -> Option<Vec<i64>> {
        let field = |fields: &[i64], index, default| fields.get(index).copied().unwrap_or(default);
        let (first, second, third) = (*self.date.first()?, field(&self.date, 1, 1), field(&self.date, 2, 1));
        let year_leads = self.is_iso || !(1..=31).contains(&first);
        let (year, month, day) = match (self.named_month, year_leads) {
            (None, true) => (first, second, third),
            (None, false) => (third, first, second),
            (Some(month), true) => (first, month, second),
            (Some(month), false) => (second, month, first),
        };
        let year = match year {
            0..50 if !self.is_iso => year + 2000,
            50..100 if !self.is_iso => year + 1900,
            _ => year,
        };
        let [hours, minutes, seconds, millis] = [0, 1, 2, 3].map(|index| field(&self.time, index, 0));
        let hours = self.half_day.map_or(Some(hours), |half_day| (hours <= 12).then_some(hours % 12 + half_day))?;
        let millis_of_day = ((hours * 60 + minutes) * 60 + seconds) * 1000 + millis;
        let valid_time = minutes < 60 && seconds < 60 && millis < 1000 && millis_of_day <= 86_400_000;
        let offset_minutes = self.zone.map(|(sign, hours, minutes)| sign * (hours * 60 + minutes.unwrap_or(0)));
        ((1..=12).contains(&month) && (1..=31).contains(&day) && valid_time)
            .then(|| [year, month, day, millis_of_day].into_iter().chain(offset_minutes).collect())
    }
}
