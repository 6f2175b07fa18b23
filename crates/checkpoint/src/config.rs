//! Typed access to one object of a config file. It remembers which keys were read, so that the
//! rest can be refused or listed.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::json::Object;
use crate::{Error, Result};

/// No real model has a dimension near this, and products of two cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;

pub(crate) struct Config<'a> {
    object: &'a Object,
    file: &'a str,
    prefix: String,
    read: RefCell<BTreeSet<&'a str>>,
}

impl<'a> Config<'a> {
    pub fn new(object: &'a Object, file: &'a str) -> Self {
        Self { object, file, prefix: String::new(), read: RefCell::default() }
    }

    /// The value of `key`. Null means absent.
    pub fn raw(&self, key: &str) -> Option<&'a Value> {
        let (key, value) = self.object.get_key_value(key)?;
        self.read.borrow_mut().insert(key);
        Some(value).filter(|value| !value.is_null())
    }

    /// Whether `key` is written out as null, for the few keys whose default is not "none".
    pub fn is_null(&self, key: &str) -> bool {
        self.raw(key).is_none() && self.object.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.object.keys().map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse =
            |value| T::deserialize(value).map_err(|e| self.error(key, format!("has an {e}")));
        self.raw(key).map(parse).transpose()
    }

    pub fn require<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.require(key, self.get(key)?)
    }

    /// A count or a width.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        match self.get::<usize>(key)? {
            Some(size) if !(1..=MAX_DIMENSION).contains(&size) => {
                Err(self.error(key, format!("is {size}, expected 1 to {MAX_DIMENSION}")))
            }
            size => Ok(size),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.require(key, self.size(key)?)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(x) if x <= 0.0 => Err(self.error(key, format!("is {x}, expected more than 0"))),
            x => Ok(x),
        }
    }

    pub fn section(&self, key: &str) -> Result<Option<Config<'a>>> {
        let Some(value) = self.raw(key) else { return Ok(None) };
        let object = value.as_object().ok_or_else(|| self.error(key, "is not an object"))?;
        Ok(Some(Self { prefix: format!("{}{key}.", self.prefix), ..Self::new(object, self.file) }))
    }

    /// Marks keys that are known not to change the numbers.
    pub fn pass_over(&self, keys: &[&str]) {
        for key in keys {
            self.raw(key);
        }
    }

    /// The full paths of the keys that nothing has read.
    pub fn unread(&self) -> Vec<String> {
        let read = self.read.borrow();
        let unread = self.object.iter().filter(|(k, v)| !v.is_null() && !read.contains(k.as_str()));
        unread.map(|(key, _)| format!("{}{key}", self.prefix)).collect()
    }

    pub fn error(&self, key: &str, problem: impl Into<String>) -> Error {
        let key = format!("{}{key}", self.prefix);
        Error::Setting { file: self.file.to_owned(), key, problem: problem.into() }
    }

    /// Refuses the value that `key` has.
    pub fn unsupported(&self, key: &str, hint: impl Into<String>) -> Error {
        let value = self.object.get(key).unwrap_or(&Value::Null);
        Error::unsupported(format!("`{}{key}`: {value} in {}", self.prefix, self.file), hint)
    }
}
