//! Placeholders such as `{dump}` in a command's arguments. A substituted value is never expanded
//! again, and no shell sees it, so a prompt stays one argument whatever it holds.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::LazyLock;

use regex::Regex;

use super::{Error, Result};

/// The argument that stands for the settings' flags.
pub const FLAGS: &str = "{flags}";

/// `${name}` is left to whatever reads the argument, and `{{name}}` is a literal `{name}`.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{[a-z_]+\}|\{(?<literal>\{[a-z_]+\})\}|\{(?<name>[a-z_]+)\}")
        .expect("valid pattern")
});

#[derive(Clone, Default)]
pub struct Values(BTreeMap<&'static str, OsString>);

impl Values {
    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.0.insert(name, value.into());
    }

    pub fn fill(&self, template: &str) -> Result<OsString> {
        let (mut filled, mut done) = (OsString::new(), 0);
        for found in PLACEHOLDER.captures_iter(template) {
            let whole = found.get_match();
            filled.push(&template[done..whole.start()]);
            match found.name("name").map(|name| name.as_str()) {
                Some(name) => filled.push(self.0.get(name).ok_or_else(|| self.missing(name))?),
                None => filled.push(found.name("literal").unwrap_or(whole).as_str()),
            }
            done = whole.end();
        }
        filled.push(&template[done..]);
        Ok(filled)
    }

    /// `command`, with `flags` in the place of `{flags}`.
    pub fn command(&self, command: &[String], flags: &[&String]) -> Result<Vec<OsString>> {
        let words =
            command.iter().flat_map(|word| if word == FLAGS { flags.to_vec() } else { vec![word] });
        words.map(|word| self.fill(word)).collect()
    }

    fn missing(&self, name: &str) -> Error {
        let hint = match name {
            "flags" => "it must be a whole argument of a command".into(),
            "model" | "prompt" => format!("give the case a `{name}`"),
            "port" => "it is for an engine with a `url` and a `command`".into(),
            "ids" => "give the case `ids`, or a `prompt` and a `model` with a tokenizer".into(),
            _ => {
                let known: Vec<_> = self.0.keys().map(|name| format!("{{{name}}}")).collect();
                format!(
                    "use {FLAGS}, {}; `{{{{{name}}}}}` gives the braces themselves",
                    known.join(", ")
                )
            }
        };
        Error::refused(format!("`{{{name}}}` has no value"), hint)
    }
}

pub fn mentions(template: &str, name: &str) -> bool {
    PLACEHOLDER
        .captures_iter(template)
        .any(|found| found.name("name").is_some_and(|n| n.as_str() == name))
}
