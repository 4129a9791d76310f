//! An API's description. It stays text, and only the part in hand becomes a tree, since a whole tree is ten times larger.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use percent_encoding::percent_decode_str;
use serde_json::{Value, value::RawValue};

use crate::plumbing::loose_json::Members;

const MOST_HOPS: usize = 32;

pub struct Document<'a> {
    text: &'a str,
    /// The members of each object or list that has been looked into, by the address of its text.
    opened: RefCell<HashMap<*const u8, Rc<Members<'a>>>>,
}

impl<'a> Document<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, opened: RefCell::default() }
    }

    pub fn mentions(&self, words: &str) -> bool {
        memchr::memmem::find(self.text.as_bytes(), words.as_bytes()).is_some()
    }

    /// Anything but an object or a list has no members.
    pub fn members(&self, json: &'a str) -> Rc<Members<'a>> {
        let open = || {
            let items = || serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default().into_iter().enumerate();
            Rc::new(
                Members::parse(json)
                    .unwrap_or_else(|| Members(items().map(|(index, item)| (index.to_string(), item)).collect())),
            )
        };
        self.opened.borrow_mut().entry(json.as_ptr()).or_insert_with(open).clone()
    }

    /// Only a reference within the document leads anywhere.
    pub fn text_at(&self, reference: &str) -> Option<&'a str> {
        let pointer = percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy();
        pointer
            .split('/')
            .skip(1)
            .try_fold(self.text, |json, key| self.members(json).raw(&key.replace("~1", "/").replace("~0", "~")))
    }

    /// `null` if there is no such part.
    pub fn at(&self, reference: &str) -> Value {
        self.text_at(reference).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// Follows `$ref` to the value that it stands for.
    pub fn resolve(&self, value: &Value) -> Result<Value, String> {
        let mut value = value.clone();
        for _ in 0..MOST_HOPS {
            let Some(reference) = value["$ref"].as_str() else { return Ok(value) };
            value = match self.at(reference) {
                Value::Null if reference.starts_with('#') => {
                    return Err(format!("{reference:?} is not in the description"));
                }
                Value::Null => return Err("it refers to another file, which is never fetched".into()),
                target => target,
            };
        }
        Err("its references form a circle".into())
    }
}
