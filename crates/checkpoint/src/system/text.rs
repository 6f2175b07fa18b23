//! Makes text that came from a file safe to print.

use std::fmt::{Display, Write};

/// Whether a terminal would act on `c`, or reorder or break a line at it, instead of showing it.
pub fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with its line breaks and other control characters spelled out, as in `\n` and `\u{1b}`.
pub fn one_line(text: impl Display) -> String {
    escape(&text.to_string(), is_control)
}

/// The same, but line feeds and tabs stay.
pub fn printable(text: impl Display) -> String {
    escape(&text.to_string(), |c| is_control(c) && !matches!(c, '\n' | '\t'))
}

fn escape(text: &str, is_escaped: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match is_escaped(c) {
            true => write!(shown, "{}", c.escape_default()).expect("a string takes any text"),
            false => shown.push(c),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_control_characters_are_spelled_out() {
        let text = "é \"你\" \\\u{1b}[2J\u{9b}\u{202e}\r\n\t";
        assert_eq!(one_line(text), r#"é "你" \\u{1b}[2J\u{9b}\u{202e}\r\n\t"#);
        assert_eq!(printable(text), "é \"你\" \\\\u{1b}[2J\\u{9b}\\u{202e}\\r\n\t");
    }
}
