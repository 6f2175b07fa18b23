//! The one JSON reader and writer for configs and side files, in Python's dialect.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::{Error, Result};

pub type Object = Map<String, Value>;

/// Far above the largest real index or tokenizer, which are tens of megabytes.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Python writes these bare. Strings are matched too, so that words inside them are passed over.
static BARE_FLOAT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("valid pattern"));
static WRAPPED_FLOAT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\{\s*"__bare__": "(-?Infinity|NaN)"\s*\}"#).expect("valid pattern")
});

/// Reads a UTF-8 file without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_string(&mut text))
        .map_err(Error::io("read", path))?;
    if text.len() as u64 > MAX_TEXT_BYTES {
        let problem = format!("is larger than {} MiB", MAX_TEXT_BYTES >> 20);
        return Err(Error::file(path, problem, "check that this is the right file"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read(path: &Path) -> Result<Object> {
    parse(&read_text(path)?).map_err(|cause| {
        Error::file(path, format!("is not a JSON object: {cause}"), "repair it or fetch it again")
    })
}

/// Like [`read`], for a side file that may be absent.
pub fn read_if_present(path: &Path) -> Result<Option<Object>> {
    // A dangling link into a pruned cache is a damaged file, not an absent one.
    path.symlink_metadata().is_ok().then(|| read(path)).transpose()
}

pub fn write(path: &Path, object: &Object) -> Result<()> {
    fs::write(path, render(object)).map_err(Error::io("write", path))
}

/// Sets every key of the object `values` in `object`.
pub fn state(object: &mut Object, values: Value) {
    let Value::Object(values) = values else { panic!("only an object has keys to state") };
    object.extend(values);
}

fn parse(text: &str) -> serde_json::Result<Object> {
    let text = BARE_FLOAT.replace_all(text, |found: &Captures| match found.get(1) {
        Some(float) => format!(r#"{{"__bare__": "{}"}}"#, float.as_str()),
        None => found[0].to_owned(),
    });
    serde_json::from_str(&text)
}

fn render(object: &Object) -> String {
    let text = serde_json::to_string_pretty(object).expect("JSON values always serialize");
    WRAPPED_FLOAT.replace_all(&text, "$1").into_owned() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_floats_survive_a_rewrite_and_strings_are_left_alone() {
        let object = parse(r#"{"a": -Infinity, "b": "say \"NaN\"", "c": [NaN]}"#).unwrap();
        assert_eq!(object["b"], "say \"NaN\"");
        let expected =
            "{\n  \"a\": -Infinity,\n  \"b\": \"say \\\"NaN\\\"\",\n  \"c\": [\n    NaN\n  ]\n}\n";
        assert_eq!(render(&object), expected);
    }

    #[test]
    fn deep_nesting_is_an_error() {
        assert!(parse(&format!(r#"{{"a": {}"#, "[".repeat(200_000))).is_err());
    }
}
