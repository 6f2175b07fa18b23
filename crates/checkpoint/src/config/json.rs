//! The one JSON reader and writer for configs and side files, in Python's dialect.

use std::borrow::Cow;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::{Error, ErrorExt, Result, file};

pub type Object = Map<String, Value>;

/// Several times those of the largest real tokenizer. Each takes about 100 bytes in memory.
const MAX_VALUES: usize = 1 << 23;

/// Python writes these bare. Strings are matched too, so that words inside them are passed over.
static BARE_FLOAT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"?|(-?Infinity|NaN)"#).expect("valid pattern"));
static WRAPPED_FLOAT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\{\s*"__bare__": "(-?Infinity|NaN)"\s*\}"#).expect("valid pattern")
});

/// The text of a JSON file, for a parser of its own.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = file::read_text(path, file::MAX_TEXT_BYTES)?;
    check_size(&text, path).map(|()| text)
}

/// Fails if the JSON `text` of `path` could take far more memory than any real file does.
pub fn check_size(text: &str, path: &Path) -> Result<()> {
    if text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > MAX_VALUES {
        let problem = format!("has over {MAX_VALUES} commas and brackets");
        return Err(Error::file(path, problem, "check that this is the right file"));
    }
    Ok(())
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

/// `text` with Python's bare floats as objects, which [`number`] reads.
fn wrap_floats(text: &str) -> Cow<'_, str> {
    BARE_FLOAT.replace_all(text, |found: &Captures| match found.get(1) {
        Some(float) => format!(r#"{{"__bare__": "{}"}}"#, float.as_str()),
        None => found[0].to_owned(),
    })
}

pub fn parse(text: &str) -> serde_json::Result<Object> {
    serde_json::from_str(&wrap_floats(text))
}

/// A number, be it NaN or infinite.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value["__bare__"].as_str()?.parse().ok())
}

/// Each record of JSON lines, with the line that it ends on. A list of records counts as its items.
pub fn records(text: &str, path: &Path, hint: &str) -> Result<Vec<(usize, Value)>> {
    check_size(text, path)?;
    let text = wrap_floats(text);
    let (mut stream, mut all) = (serde_json::Deserializer::from_str(&text).into_iter(), Vec::new());
    let (mut line, mut counted) = (1, 0);
    while let Some(value) = stream.next() {
        let value = value
            .map_err(|cause| Error::file(path, format!("is not JSON lines: {cause}"), hint))?;
        line += text[counted..stream.byte_offset()].matches('\n').count();
        counted = stream.byte_offset();
        match value {
            Value::Array(items) => all.extend(items.into_iter().map(|item| (line, item))),
            record => all.push((line, record)),
        }
    }
    Ok(all)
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
