//! minijinja, set up to give what transformers' Jinja2 gives.

use std::fmt::Write;

use minijinja::value::{Kwargs, Value, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State};

use super::python_text::{Json, display};

pub fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub fn environment() -> Environment<'static> {
    let mut env = Environment::new();
    env.set_trim_blocks(true);
    env.set_lstrip_blocks(true);
    env.set_unknown_method_callback(method);
    env.set_formatter(|out, _, value| Ok(out.write_str(&display(value)?)?));
    env.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    env.add_function("strftime_now", |format: String| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(&format))
            .map(|()| text)
            .map_err(|_| failure(format!("bad date format `{format}`")))
    });
    env.add_filter("string", |value: Value| display(&value));
    env.add_filter("tojson", |value: Value, options: Kwargs| Json::new(&options)?.dumps(&value));
    for name in ["length", "count"] {
        env.add_filter(name, |value: Value| match value.is_undefined() {
            true => Ok(0),
            false => minijinja::filters::length(&value),
        });
    }

    // Jinja2 asks Python: an undefined value acts as an empty list, and a bool is a number.
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String as Text, Undefined};
    env.add_test("iterable", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map | Iterable)
    });
    env.add_test("sequence", |value: Value| {
        matches!(value.kind(), Undefined | Text | Seq | Map) || value.len().is_some()
    });
    env.add_test("number", |value: Value| matches!(value.kind(), Number | Bool));
    env
}

/// Python's methods, with those that minijinja-contrib lacks.
fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let argument = || from_args::<(&str,)>(args).map(|(only,)| only);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let at = argument()?;
            Value::from_iter(text.split_once(at).map_or([text, "", ""], |(a, b)| [a, at, b]))
        }
        (Some(text), "rpartition") => {
            let at = argument()?;
            Value::from_iter(text.rsplit_once(at).map_or(["", "", text], |(a, b)| [a, at, b]))
        }
        (Some(text), "rsplit") if !args.is_empty() => {
            let (at, most): (&str, Option<i64>) = from_args(args)?;
            let most = most.and_then(|most| usize::try_from(most).ok());
            let parts: Vec<_> = text.rsplitn(most.map_or(usize::MAX, |n| n + 1), at).collect();
            parts.into_iter().rev().collect()
        }
        // Python counts characters, not bytes.
        (Some(text), "find" | "rfind" | "index" | "rindex") => {
            let part = argument()?;
            match if name.starts_with('r') { text.rfind(part) } else { text.find(part) } {
                Some(at) => text[..at].chars().count().into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(failure("substring not found")),
            }
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)?,
    })
}
