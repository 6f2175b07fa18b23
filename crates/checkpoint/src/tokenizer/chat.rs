//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, ErrorKind, context};
use regex::Regex;

use crate::{Error, ErrorExt, Result, file, guard, json};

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

pub(crate) struct ChatTemplate {
    path: PathBuf,
    source: Option<String>,
    special_tokens: BTreeMap<String, String>,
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

        let jinja = folder.join("chat_template.jinja");
        let source = if jinja.symlink_metadata().is_ok() {
            path = jinja;
            Some(file::read_text(&path, file::MAX_TEXT_BYTES)?)
        } else {
            let template = config.get("chat_template");
            let named =
                template.and_then(|t| t.as_array()?.iter().find(|t| t["name"] == "default"));
            named
                .map(|named| &named["template"])
                .or(template)
                .and_then(|t| t.as_str())
                .map(String::from)
        };
        Ok(Self { path, source, special_tokens })
    }

    /// The template that the file at `path` holds among other things.
    pub fn within(path: &Path, source: Option<String>) -> Self {
        Self { path: path.to_owned(), source, special_tokens: BTreeMap::new() }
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
        let source = source.replace("\r\n", "\n");
        let source = GENERATION_TAG.replace_all(&source, "${1}${2}with${3}").into_owned();
        let values = context! {
            messages => turns.iter().map(|(role, content)| context! { role, content }).collect::<Vec<_>>(),
            add_generation_prompt => turns.last().is_none_or(|(role, _)| *role != "assistant"),
            tools => (),
            documents => (),
            ..Value::from_serialize(&self.special_tokens)
        };
        let limits = (TIME_LIMIT, (8 << 20) + STACK_PER_BYTE * source.len());
        let render = move || environment().render_str(&source, values);
        guard::in_time(&self.path, limits, render).map(Some).map_err(refuse)
    }
}

fn environment() -> Environment<'static> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut env = Environment::new();
    env.set_trim_blocks(true);
    env.set_lstrip_blocks(true);
    env.set_fuel(Some(FUEL));
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    env.add_function("strftime_now", move |format: String| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(&format))
            .map(|()| text)
            .map_err(|_| failure(format!("bad date format `{format}`")))
    });
    env.add_filter("tojson", move |value: Value, options: Kwargs| {
        python_json(&value, options.get("indent")?).map_err(|cause| failure(cause.to_string()))
    });
    env
}

/// `json.dumps(value, ensure_ascii=False)`: no HTML escapes, and a space after each separator.
fn python_json(value: &Value, indent: Option<u8>) -> serde_json::Result<String> {
    let spaces = vec![b' '; indent.unwrap_or(0).into()];
    let mut bytes = Vec::new();
    let formatter = serde_json::ser::PrettyFormatter::with_indent(&spaces);
    serde::Serialize::serialize(
        value,
        &mut serde_json::Serializer::with_formatter(&mut bytes, formatter),
    )?;
    let text = String::from_utf8(bytes).expect("serde_json writes UTF-8");
    // Strings hold only escaped line feeds, so each real one is the formatter's.
    Ok(if indent.is_some() { text } else { text.replace(",\n", ", ").replace('\n', "") })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<Option<String>> {
        let special_tokens = [("bos_token".into(), "<s>".into())].into();
        ChatTemplate { path: PathBuf::new(), source: Some(source.into()), special_tokens }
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
