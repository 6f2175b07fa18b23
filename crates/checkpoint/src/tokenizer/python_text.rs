//! A template's values as Python prints them: by `str`, and by `json.dumps`.

use minijinja::Error;
use minijinja::value::{Kwargs, Value, ValueKind};

use super::jinja::failure;

/// Deeper than any real tool's schema. A namespace can hold itself.
const MAX_DEPTH: usize = 64;

/// The arguments of `json.dumps`.
pub struct Json {
    ensure_ascii: bool,
    indent: Option<u8>,
    sort_keys: bool,
    /// Between items, and after a key.
    separators: [String; 2],
}

impl Json {
    /// With the defaults of transformers' `tojson`.
    pub fn new(options: &Kwargs) -> Result<Self, Error> {
        let indent: Option<u8> = options.get("indent")?;
        let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
        let separators = match options.get::<Option<Vec<String>>>("separators")? {
            Some(given) => {
                given.try_into().map_err(|_| failure("`separators` takes two strings"))?
            }
            None => usual,
        };
        let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
        Ok(Self {
            ensure_ascii: flag("ensure_ascii")?,
            indent,
            sort_keys: flag("sort_keys")?,
            separators,
        })
    }

    pub fn dumps(&self, value: &Value) -> Result<String, Error> {
        self.nested(value, 0, &|leaf, is_key| {
            let text = match leaf.kind() {
                ValueKind::Undefined => return Err(failure("an undefined value is not JSON")),
                _ => serde_json::to_string(leaf).map_err(|cause| failure(cause.to_string()))?,
            };
            let text = if is_key && leaf.as_str().is_none() { format!("\"{text}\"") } else { text };
            if !self.ensure_ascii {
                return Ok(text);
            }
            let escape = |unit: u16| match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => char::from(byte).into(),
                _ => format!("\\u{unit:04x}"),
            };
            Ok(text.encode_utf16().map(escape).collect())
        })
    }

    /// Lays out lists and dictionaries. `leaf` spells any other value, and is told if it is a key.
    fn nested(
        &self,
        value: &Value,
        depth: usize,
        leaf: &dyn Fn(&Value, bool) -> Result<String, Error>,
    ) -> Result<String, Error> {
        let [open, close] = match value.kind() {
            _ if depth > MAX_DEPTH => return Err(failure("a value is nested too deeply")),
            ValueKind::Map => ['{', '}'],
            ValueKind::Seq | ValueKind::Iterable => ['[', ']'],
            _ => return leaf(value, false),
        };
        let (is_map, [comma, colon]) = (value.kind() == ValueKind::Map, &self.separators);
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        let line = |depth: usize| match self.indent.filter(|_| !items.is_empty()) {
            Some(width) => format!("\n{}", " ".repeat(depth * usize::from(width))),
            None => String::new(),
        };
        let spell = |item: &Value| {
            let (key, item) = match is_map {
                true => (leaf(item, true)? + colon, value.get_item(item)?),
                false => (String::new(), item.clone()),
            };
            Ok(line(depth + 1) + &key + &self.nested(&item, depth + 1, leaf)?)
        };
        let spelled: Vec<_> = items.iter().map(spell).collect::<Result<_, Error>>()?;
        Ok(format!("{open}{}{}{close}", spelled.join(comma), line(depth)))
    }
}

/// `str(value)`: a string as it is, and in quotes inside a list or a dictionary.
pub fn display(value: &Value) -> Result<String, Error> {
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    let separators = [", ", ": "].map(String::from);
    let layout = Json { ensure_ascii: false, indent: None, sort_keys: false, separators };
    layout.nested(value, 0, &|leaf, _| Ok(leaf.as_str().map_or_else(|| leaf.to_string(), quoted)))
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}
