//! Regexes from files and users, in Python's dialect, with a bound on the work that one may take.

use fancy_regex::{Expr, Regex, RegexBuilder};

use crate::{Error, Result};

/// For each name, which is under 100 bytes. A lookaround that is tried everywhere takes a few thousand.
const MAX_BACKTRACKS: usize = 50_000;
const MAX_COMPILED_BYTES: usize = 4 << 20;
/// A count such as `\b{99999}` is run through with no backtracking, so it needs a limit of its own.
const MAX_REPEATS: usize = 256;

pub fn compile(pattern: &str) -> Result<Regex> {
    check_repeats(pattern).map_err(|cause| refuse(pattern, &cause))?;
    let mut builder = RegexBuilder::new(pattern);
    builder.backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_COMPILED_BYTES);
    builder.build().map_err(|cause| refuse(pattern, &cause))
}

/// Python's `re.match` on any of `names`: anchored at the start, and not at the end.
pub fn matches(regex: &Regex, names: &[&str]) -> Result<bool> {
    for name in names {
        let found = regex.find(name).map_err(|cause| refuse(regex.as_str(), &cause))?;
        if found.is_some_and(|found| found.start() == 0) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A pattern that does not parse is left for its compiler to refuse.
pub fn check_repeats(pattern: &str) -> Result<(), String> {
    match Expr::parse_tree(pattern).is_ok_and(|tree| repeats(&tree.expr) > MAX_REPEATS) {
        true => Err(format!("a regex repeats a part over {MAX_REPEATS} times")),
        false => Ok(()),
    }
}

/// The most times that any part of `expr` must match.
fn repeats(expr: &Expr) -> usize {
    match expr {
        Expr::Repeat { child, lo, .. } => repeats(child).saturating_mul(*lo.max(&1)),
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().map(repeats).max().unwrap_or(1),
        Expr::Group(inner) | Expr::LookAround(inner, _) | Expr::AtomicGroup(inner) => {
            repeats(inner)
        }
        Expr::Conditional { condition, true_branch, false_branch } => {
            repeats(condition).max(repeats(true_branch)).max(repeats(false_branch))
        }
        _ => 1,
    }
}

fn refuse(pattern: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::unsupported(format!("the target `re:{pattern}`"), format!("correct its regex: {cause}"))
}
