//! Typed access to one object of a config file. It remembers which keys were read, so that the
//! rest can be refused or listed.

pub mod json;
pub(crate) mod rope_keys;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::LazyLock;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::json::Object;
use crate::{Error, Granularity, Result};

/// No real model has a dimension near this, and products of two cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;

/// Keys that are known not to change the numbers: notes, training settings, and the generation
/// settings that transformers 4 copied into every nested config.
static INERT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) (^|\.) (
        _.* | auto_map | transformers_version | transformers\.js_config | is_llama_config | (torch_)?dtype
        | use_bfloat16 | attn_implementation | cache_implementation | use_cache | pretraining_tp
        | \w+_token_(id|index) | \w*dropout\w* | \w+_pdrop | drop_path_rate | initializer_\w+ | router_\w+_(coef|noise)
        | output_\w+ | return_dict\w* | id2label | label2id | is_decoder | is_encoder_decoder | tie_encoder_decoder
        | add_cross_attention | chunk_size_feed_forward | pruned_heads | torchscript | tf_legacy_loss
        | do_sample | early_stopping | temperature | top_k | top_p | typical_p | \w+_penalty | \w*no_repeat_ngram_size
        | (min|max)_length | num_beam\w+ | num_return_sequences | remove_invalid_values | tie_word_embeddings
        | experts_implementation | fusion_config | tie_last_hidden_states | tokenizer_class
    )$";
    Regex::new(pattern).expect("valid pattern")
});

pub(crate) struct Config<'a> {
    object: &'a Object,
    file: &'a str,
    prefix: String,
    read: RefCell<BTreeSet<&'a str>>,
    /// Shared with its sections.
    warnings: Rc<RefCell<Vec<String>>>,
}

impl<'a> Config<'a> {
    pub fn new(object: &'a Object, file: &'a str) -> Self {
        Self {
            object,
            file,
            prefix: String::new(),
            read: RefCell::default(),
            warnings: Rc::default(),
        }
    }

    /// The same, as the section `key` of its file.
    pub fn under(self, key: &str) -> Self {
        Self { prefix: format!("{key}."), ..self }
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

    /// A count with a default and a limit of its own.
    pub fn at_most(&self, key: &str, default: usize, limit: usize) -> Result<usize> {
        match self.size(key)?.unwrap_or(default) {
            count if count > limit => {
                Err(self.error(key, format!("is {count}, expected at most {limit}")))
            }
            count => Ok(count),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.require(key, self.size(key)?)
    }

    /// Which of `choices` the key names, in any case. The first is the default.
    pub fn one_of(&self, key: &str, choices: &[&'static str]) -> Result<&'static str> {
        let Some(value) = self.get::<String>(key)? else { return Ok(choices[0]) };
        let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(&value));
        found
            .copied()
            .ok_or_else(|| self.unsupported(key, format!("bloomery reads {}", choices.join(", "))))
    }

    /// A group size, where -1 means a whole row.
    pub fn group(&self, key: &str) -> Result<Option<Granularity>> {
        match self.get::<i64>(key)? {
            Some(-1) => Ok(Some(Granularity::Channel)),
            _ => Ok(self.size(key)?.map(Granularity::Group)),
        }
    }

    /// The height and width of a block.
    pub fn block(&self, key: &str) -> Result<Option<Granularity>> {
        match self.get::<[u32; 2]>(key)? {
            Some([0, _] | [_, 0]) => Err(self.error(key, "has a side of 0")),
            sides => {
                Ok(sides.map(|[height, width]| Granularity::Block(height as usize, width as usize)))
            }
        }
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(x) if x <= 0.0 => Err(self.error(key, format!("is {x}, expected more than 0"))),
            Some(x) if !(x as f32).is_normal() => {
                Err(self.error(key, format!("is {x:e}, which f32 cannot hold")))
            }
            x => Ok(x),
        }
    }

    pub fn section(&self, key: &str) -> Result<Option<Config<'a>>> {
        let Some(value) = self.raw(key) else { return Ok(None) };
        let object = value.as_object().ok_or_else(|| self.error(key, "is not an object"))?;
        let (prefix, warnings) = (format!("{}{key}.", self.prefix), self.warnings.clone());
        Ok(Some(Self { prefix, warnings, ..Self::new(object, self.file) }))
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

    /// The unread keys of a model's config that might matter.
    pub fn unknown(&self) -> Vec<String> {
        self.unread().into_iter().filter(|key| !INERT.is_match(key)).collect()
    }

    /// Notes that `key` is read as transformers reads it, and not as another engine does.
    pub fn warn(&self, key: &str, problem: &str) {
        self.warnings.borrow_mut().push(format!("`{}{key}` {problem}", self.prefix));
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warnings.take()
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
