//! A CLDR date pattern, such as `MMM d, y`, that can be edited field by field.

use std::fmt;

pub enum Item {
    Field {
        letter: char,
        width: usize,
    },
    /// As it is spelled in the pattern, quotes included.
    Literal(char),
}

pub struct Pattern(Vec<Item>);

impl Pattern {
    pub fn parse(text: &str) -> Self {
        let (mut items, mut quoted) = (Vec::new(), false);
        for c in text.chars() {
            quoted ^= c == '\'';
            match items.last_mut() {
                // V8 keeps the plain space that browsers had before CLDR put a narrow one before AM and PM.
                _ if c == '\u{202F}' => items.push(Item::Literal(' ')),
                _ if quoted || !c.is_ascii_alphabetic() => items.push(Item::Literal(c)),
                Some(Item::Field { letter, width }) if *letter == c => *width += 1,
                _ => items.push(Item::Field { letter: c, width: 1 }),
            }
        }
        Self(items)
    }

    /// The letter and width of each field whose letter is among `letters`.
    pub fn fields(&mut self, letters: &str) -> impl Iterator<Item = (&mut char, &mut usize)> {
        self.0.iter_mut().filter_map(move |item| match item {
            Item::Field { letter, width } if letters.contains(*letter) => Some((letter, width)),
            _ => None,
        })
    }

    pub fn set_width(&mut self, letters: &str, width: impl Fn(usize) -> usize) {
        self.fields(letters).for_each(|(_, current)| *current = width(*current));
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|item| match *item {
            Item::Field { letter, width } => (0..width).try_for_each(|_| write!(f, "{letter}")),
            Item::Literal(c) => write!(f, "{c}"),
        })
    }
}
