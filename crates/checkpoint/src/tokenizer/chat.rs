//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use minijinja::{Value, context};
use regex::Regex;

use super::jinja::environment;
use crate::{Error, ErrorExt, Result, file, guard, json};

pub const FILE: &str = "chat_template.jinja";
/// The folder of the other templates, each as `NAME.jinja`.
const NAMED: &str = "additional_chat_templates";
/// Where a multimodal model may keep its only template. Tokenizers do not look there.
const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "chat_template.json"];
/// The name of the template that is used unless another is asked for.
pub const DEFAULT: &str = "default";

/// Real templates take a few thousand instructions for one turn; an endless one stops here.
const FUEL: u64 = 5_000_000;
/// One instruction can be endless too. Real templates take a millisecond.
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Several times the longest real template.
const MAX_BYTES: usize = 128 << 10;
/// The parser may recurse once for each byte.
const STACK_PER_BYTE: usize = 2 << 10;

/// transformers' own tag marks the assistant's text for training, and renders as nothing.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("valid pattern"));

#[derive(Default)]
pub(crate) struct ChatTemplate {
    path: PathBuf,
    source: Option<String>,
    named: BTreeMap<String, String>,
    special_tokens: BTreeMap<String, String>,
    /// `add_bos_token` and `add_eos_token`, where tokenizer_config.json states them.
    adds: [Option<bool>; 2],
}

impl ChatTemplate {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut path = folder.join("tokenizer_config.json");
        let config = json::read_if_present(&path)?.unwrap_or_default();
        let older =
            json::read_if_present(&folder.join("special_tokens_map.json"))?.unwrap_or_default();
        let special_tokens = older
            .iter()
            .chain(&config)
            .filter(|(key, _)| key.ends_with("_token"))
            .filter_map(|(key, token)| {
                Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into()))
            })
            .collect();

        let adds = ["add_bos_token", "add_eos_token"].map(|key| config.get(key)?.as_bool());

        let mut named = BTreeMap::new();
        if folder.join(NAMED).is_dir() {
            for file in file::list(&folder.join(NAMED))? {
                if let Some(name) = file.strip_suffix(".jinja").filter(|_| !file.starts_with('.')) {
                    let text =
                        file::read_text(&folder.join(NAMED).join(&file), file::MAX_TEXT_BYTES)?;
                    named.insert(name.to_owned(), text);
                }
            }
        }
        if folder.join(FILE).symlink_metadata().is_ok() {
            path = folder.join(FILE);
            named.insert(DEFAULT.into(), file::read_text(&path, file::MAX_TEXT_BYTES)?);
        }
        if !named.contains_key(DEFAULT) {
            named.extend(templates_in(&config));
        }
        for file in PROCESSOR_FILES.map(|name| folder.join(name)) {
            if named.is_empty() {
                named = templates_in(&json::read_if_present(&file)?.unwrap_or_default());
                path = if named.is_empty() { path } else { file };
            }
        }
        Ok(Self { special_tokens, adds, ..Self::within(&path, named) })
    }

    /// The templates, by name, that the file at `path` holds among other things.
    pub fn within(path: &Path, mut named: BTreeMap<String, String>) -> Self {
        Self { path: path.to_owned(), source: named.remove(DEFAULT), named, ..Self::default() }
    }

    pub fn named(&self) -> &BTreeMap<String, String> {
        &self.named
    }

    /// `chat_template` as tokenizer_config.json holds it: one template, or a list of named ones.
    pub fn to_json(&self) -> Option<serde_json::Value> {
        if self.named.is_empty() {
            return self.source().map(Into::into);
        }
        let others = self.named.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let all = self.source().map(|text| (DEFAULT, text)).into_iter().chain(others);
        Some(all.map(|(name, text)| serde_json::json!({"name": name, "template": text})).collect())
    }

    pub fn is_the_processors(&self) -> bool {
        PROCESSOR_FILES.iter().any(|name| self.path.ends_with(name))
    }

    pub fn adds(&self) -> [Option<bool>; 2] {
        self.adds
    }

    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// The folder or the GGUF file that it belongs to.
    pub fn holder(&self) -> &Path {
        self.path
            .parent()
            .filter(|_| self.path.ends_with("tokenizer_config.json"))
            .unwrap_or(&self.path)
    }

    pub fn special_tokens(&self) -> &BTreeMap<String, String> {
        &self.special_tokens
    }

    pub fn add_special_tokens(&mut self, tokens: impl Iterator<Item = (String, String)>) {
        self.special_tokens.extend(tokens);
    }

    pub fn special_token(&self, key: &str) -> Option<&str> {
        self.special_tokens.get(key).map(String::as_str)
    }

    /// One user turn, followed by the start of the assistant's.
    pub fn render(&self, message: &str) -> Result<Option<String>> {
        self.render_turns(&[("user", message.trim_start_matches('\u{feff}'))])
    }

    pub fn render_turns(&self, turns: &[(&str, &str)]) -> Result<Option<String>> {
        let Some(source) = &self.source else { return Ok(None) };
        let refuse = |cause: String| {
            let problem = format!("has a chat template that fails: {cause}");
            Error::file(&self.path, problem, "leave out `--chat` and format the prompt yourself")
        };
        if source.len() > MAX_BYTES {
            return Err(refuse(format!("it is over {} KiB", MAX_BYTES >> 10)));
        }
        // Jinja reads every line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = GENERATION_TAG.replace_all(&source, "${1}${2}with${3}").into_owned();
        let values = context! {
            messages => turns.iter().map(|(role, content)| context! { role, content }).collect::<Vec<_>>(),
            add_generation_prompt => turns.last().is_none_or(|(role, _)| *role != "assistant"),
            tools => (),
            documents => (),
            ..Value::from_serialize(&self.special_tokens)
        };
        let limits = (TIME_LIMIT, (8 << 20) + STACK_PER_BYTE * source.len());
        let render = move || {
            let mut environment = environment();
            environment.set_fuel(Some(FUEL));
            environment.render_str(&source, values)
        };
        guard::in_time(&self.path, limits, render).map(Some).map_err(refuse)
    }
}

/// The templates under the key `chat_template`, by name.
fn templates_in(file: &json::Object) -> BTreeMap<String, String> {
    use serde_json::Value::{Array, Object, String as Text};
    let entry = |name: &str, text: &serde_json::Value| Some((name.into(), text.as_str()?.into()));
    match file.get("chat_template") {
        Some(Text(only)) => [(DEFAULT.into(), only.clone())].into(),
        Some(Array(all)) => {
            all.iter().filter_map(|t| entry(t["name"].as_str()?, &t["template"])).collect()
        }
        Some(Object(all)) => all.iter().filter_map(|(name, text)| entry(name, text)).collect(),
        _ => BTreeMap::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<Option<String>> {
        let special_tokens = [("bos_token".into(), "<s>".into())].into();
        ChatTemplate { source: Some(source.into()), special_tokens, ..Default::default() }
            .render("a<b\né")
    }

    #[test]
    fn tojson_writes_what_python_writes() {
        let text = render("{{ bos_token }}{{ {'z': messages[0].content, 'a': [1, 2]} | tojson }}");
        assert_eq!(text.unwrap().unwrap(), r#"<s>{"z": "a<b\né", "a": [1, 2]}"#);
    }

    #[test]
    fn generation_tags_render_as_nothing() {
        assert_eq!(render("a {%- generation %}\r\nb{% endgeneration %}").unwrap().unwrap(), "ab");
    }

    #[test]
    fn an_endless_template_is_stopped() {
        let source =
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}";
        assert!(render(source).unwrap_err().to_string().contains("fuel"));
    }
}
