//! Tests that the crate's folders import each other in one order.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Each module may import only those before it.
const ORDER: [&str; 24] = [
    "error",
    "python_sources",
    "phrase",
    "process",
    "columns",
    "linalg",
    "output",
    "schema",
    "tolerance",
    "trace",
    "endpoint",
    "overwrite",
    "capture",
    "replay",
    "compare",
    "cause",
    "report",
    "diff",
    "logprobs",
    "eval",
    "inspect",
    "bisect",
    "check",
    "internal",
];

/// The folders that every replayer shares, but for their `native` parts.
const SHARED: [&str; 4] = ["tolerance", "replay", "cause", "report"];

/// The path under `src` of each file in a module, and its code without comments.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut folders, mut files) = (vec![root.clone()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|ending| ending == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
                let path = path.strip_prefix(&root).unwrap().to_owned();
                files.push((path, code.collect::<Vec<_>>().join("\n")));
            }
        }
    }
    files.retain(|(path, _)| !["lib", "layering"].contains(&module_of(path)));
    assert!(files.len() > ORDER.len());
    files
}

fn module_of(path: &Path) -> &str {
    path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

/// The modules that `code` names after `crate::`, alone or in braces.
fn imports(code: &str) -> Vec<&str> {
    let paths = Regex::new(r"\bcrate::(\w+|\{[^;]*\})").unwrap();
    let names = paths.captures_iter(code).flat_map(|path| {
        let mut depth = 0;
        let outermost_comma = move |c: char| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            c == ',' && depth == 1
        };
        path.get(1).unwrap().as_str().split(outermost_comma)
    });
    let names = names.filter_map(|name| {
        name.split(|c: char| !c.is_alphanumeric() && c != '_').find(|word| !word.is_empty())
    });
    // What the crate's root exports counts as the module that defines it.
    let module = |name| match name {
        "Error" | "Result" => "error",
        "Extras" | "Request" | "Sides" => "diff",
        _ if name.starts_with(char::is_uppercase) => "schema",
        _ => name,
    };
    names.map(module).collect()
}

#[test]
fn imports_are_read_from_paths_and_braces() {
    let code = "use crate::{Result, cause::{a, b}, Report};\nlet x = crate::trace::y();";
    assert_eq!(imports(code), ["error", "cause", "schema", "trace"]);
}

#[test]
fn each_folder_imports_only_earlier_ones() {
    let rank = |module: &str| {
        let rank = ORDER.iter().position(|&known| known == module);
        rank.unwrap_or_else(|| panic!("`{module}` has no place in ORDER"))
    };
    for (path, code) in sources() {
        for import in imports(&code) {
            assert!(rank(import) <= rank(module_of(&path)), "{path:?} imports `{import}`");
        }
    }
}

#[test]
fn what_every_replayer_shares_names_no_op_and_no_graph() {
    let native = Regex::new(r"\b(Op|Graph|Step|NativeSpan|NativeReplayer)\b").unwrap();
    for (path, code) in sources() {
        if SHARED.contains(&module_of(&path)) && !path.iter().any(|part| part == "native") {
            assert_eq!(native.find(&code).map(|name| name.as_str()), None, "in {path:?}");
        }
    }
}
