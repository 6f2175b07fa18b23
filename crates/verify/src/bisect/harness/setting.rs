//! A setting: one flag or environment variable of an engine, with the values to try. Case files
//! call it a `[[decision]]`.

use serde::{Deserialize, Serialize};
use toml::Value;

use super::{Error, Result};

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SettingSpec {
    name: Option<String>,
    kind: Option<Kind>,
    flag: Option<String>,
    env: Option<String>,
    values: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// It switches or limits a fusion.
    Fusion,
    /// It chooses the tensors to dump, from the fewest to the most.
    Taps,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Setting {
    pub name: String,
    pub kind: Option<Kind>,
    /// From fast to safe. The engine starts with the first.
    pub values: Vec<Choice>,
}

/// One value of a setting.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Choice {
    pub label: String,
    pub arguments: Vec<String>,
    /// A variable and its value, or `None` to unset it.
    pub variable: Option<(String, Option<String>)>,
}

impl Setting {
    pub(super) fn read_all(specs: &[SettingSpec]) -> Result<Vec<Self>> {
        let settings = specs.iter().map(Self::read).collect::<Result<Vec<_>>>()?;
        for (at, (setting, spec)) in settings.iter().zip(specs).enumerate() {
            if settings[..at].iter().any(|earlier| earlier.name == setting.name) {
                let problem = format!("two settings are named `{}`", setting.name);
                return Err(Error::refused(problem, "give each a `name` of its own"));
            }
            if let Some(env) =
                spec.env.as_ref().filter(|_| specs[..at].iter().any(|s| s.env == spec.env))
            {
                let problem = format!("two settings set `{env}`");
                return Err(Error::refused(problem, "merge them into one, with all the values"));
            }
        }
        if settings.iter().filter(|setting| setting.kind == Some(Kind::Taps)).count() > 1 {
            let hint = "merge them, with a value for each set of tensors to dump";
            return Err(Error::refused("two settings are of kind `taps`", hint));
        }
        Ok(settings)
    }

    fn read(spec: &SettingSpec) -> Result<Self> {
        let switch = spec.flag.as_deref().or(spec.env.as_deref());
        let name = spec.name.as_deref().or(switch.map(|switch| switch.trim_matches(['-', '='])));
        let name = name.filter(|name| !name.is_empty()).ok_or_else(|| {
            Error::refused("a setting has no name", "give it a `flag`, an `env` or a `name`")
        })?;
        let refuse =
            |problem: &str, hint| Error::refused(format!("the setting `{name}` {problem}"), hint);
        if spec.flag.is_some() && spec.env.is_some() {
            return Err(refuse("has both `flag` and `env`", "keep one of them"));
        }
        if spec.values.len() < 2 {
            return Err(refuse("has fewer than two values", "list them from fast to safe"));
        }
        let values = spec.values.iter().map(|value| Choice::read(spec, value));
        let values = values.collect::<Option<Vec<_>>>().ok_or_else(|| {
            let hint = match (&spec.flag, &spec.env) {
                (Some(_), _) => {
                    "a flag takes a string or number, true to stand alone, or false to be left out"
                }
                (_, Some(_)) => "a variable takes a string or number, or false to be unset",
                _ => "with no `flag` or `env`, each value is a list of arguments",
            };
            refuse("has a value of the wrong type", hint)
        })?;
        if (1..values.len()).any(|at| values[..at].iter().any(|v| v.label == values[at].label)) {
            return Err(refuse("has a value twice", "list each once, from fast to safe"));
        }
        Ok(Self { name: name.into(), kind: spec.kind, values })
    }
}

impl Choice {
    fn read(spec: &SettingSpec, value: &Value) -> Option<Self> {
        let word = |value: &Value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Integer(_) | Value::Float(_) => Some(value.to_string()),
            _ => None,
        };
        let passed = |label: String, arguments| Self { label, arguments, variable: None };
        let set = |label: String, name: &String, value| Self {
            label,
            arguments: Vec::new(),
            variable: Some((name.clone(), value)),
        };
        Some(match (&spec.flag, &spec.env, value) {
            (Some(_), _, Value::Boolean(false)) => passed("absent".into(), Vec::new()),
            (Some(flag), _, Value::Boolean(true)) => passed("present".into(), vec![flag.clone()]),
            (Some(flag), ..) if flag.ends_with('=') => {
                passed(word(value)?, vec![flag.clone() + &word(value)?])
            }
            (Some(flag), ..) => passed(word(value)?, vec![flag.clone(), word(value)?]),
            (_, Some(name), Value::Boolean(false)) => set("unset".into(), name, None),
            (_, Some(name), _) => set(word(value)?, name, word(value)),
            _ => {
                let words = value.as_array()?.iter().map(word).collect::<Option<Vec<_>>>()?;
                passed(if words.is_empty() { "absent".into() } else { words.join(" ") }, words)
            }
        })
    }
}
