//! Picks a GGUF model out of a repository's files, and names the splits of one.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::file::stays_inside;
use crate::hub::failure;
use crate::{Result, one_line};

static SPLIT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$").expect("valid pattern"));
static TYPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^(?:.*[-._/])?((?:[IT]?Q[0-9]|MXFP4)\w*|B?FP?16|FP?32)(?:[-.].*)?$")
        .expect("valid pattern")
});
/// What publishers put before a type to mark another recipe: a dynamic mix, an importance matrix.
static RECIPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)(?:^|[-._/])((?:UD|i1)[-._])$").expect("valid pattern"));

/// The name that the splits of a model share, and how many it says there are.
pub fn split_of(name: &str) -> Option<(&str, usize)> {
    let (_, [stem, count]) = SPLIT.captures(name)?.extract();
    Some((stem, count.parse().ok()?))
}

/// The name of split `index`, counted from 0.
pub fn split_name(stem: &str, index: usize, count: usize) -> String {
    format!("{stem}-{:05}-of-{count:05}.gguf", index + 1)
}

/// The files of the model that `tag` names, by its type or by its file, the first split first.
pub fn pick<'a>(id: &str, names: &[&'a str], tag: Option<&str>) -> Result<Vec<&'a str>> {
    let mut models: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for &name in names {
        // The name becomes a path in the cache. An mmproj file is a vision tower alone.
        if let Some(stem) =
            name.strip_suffix(".gguf").filter(|_| stays_inside(name) && !name.contains("mmproj"))
        {
            models.entry(split_of(name).map_or(stem, |(stem, _)| stem)).or_default().push(name);
        }
    }
    // From the most exact spelling to the loosest.
    let spellings: [fn(&str, &str) -> bool; 4] = [
        |stem, tag| stem.eq_ignore_ascii_case(tag),
        |stem, tag| types_of(stem)[0].eq_ignore_ascii_case(tag),
        |stem, tag| types_of(stem)[1].eq_ignore_ascii_case(tag),
        has_words,
    ];
    let named = |tag: &str| -> Vec<_> {
        let tag = tag.trim_end_matches(".gguf");
        let by = |fits: fn(&str, &str) -> bool| -> Vec<_> {
            models.iter().filter(|(stem, _)| fits(stem, tag)).collect()
        };
        spellings.into_iter().map(by).find(|found| !found.is_empty()).unwrap_or_default()
    };
    let problem = match tag.map(|tag| (tag, named(tag))) {
        Some((_, found)) if found.len() == 1 => {
            let mut files = found[0].1.clone();
            files.sort_unstable();
            return Ok(files);
        }
        None if models.is_empty() => {
            return Err(failure(
                id,
                "it has no weights that bloomery reads",
                "choose a repository with safetensors, PyTorch or GGUF files",
            ));
        }
        _ if models.is_empty() => {
            return Err(failure(
                id,
                "it has no GGUF files",
                "leave out the colon and what follows",
            ));
        }
        Some((tag, found)) if found.is_empty() => format!("it has no GGUF file for `{tag}`"),
        Some((tag, _)) => format!("it has several GGUF files for `{tag}`"),
        None => "it holds GGUF files, and none was chosen".into(),
    };
    let choice = |&stem: &&'a str| {
        let [label, _] = types_of(stem);
        format!("\n  {id}:{}", one_line(if named(label).len() == 1 { label } else { stem }))
    };
    let choices: String = models.keys().map(choice).collect();
    Err(failure(id, problem, &format!("choose one of{choices}")))
}

/// The type in a file's name, with its recipe and without: `UD-Q4_K_XL` and `Q4_K_XL`.
fn types_of(stem: &str) -> [&str; 2] {
    let Some(bare) = TYPE.captures(stem).and_then(|found| found.get(1)) else { return [stem; 2] };
    let recipe = RECIPE.captures(&stem[..bare.start()]).and_then(|found| found.get(1));
    [&stem[recipe.unwrap_or(bare).start()..bare.end()], bare.as_str()]
}

/// Whether `tag` is a run of whole words in `stem`. A `_` does not end one, as in `Q4_K_M`.
fn has_words(stem: &str, tag: &str) -> bool {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    words(stem).contains(&words(tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 9] = [
        "m.Q4_K.gguf",
        "m-q4_k_m.gguf",
        "m-BF16.gguf",
        "mmproj-m-F16.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "a-IQ4_XS.gguf",
        "b-IQ4_XS-imat.gguf",
        "../m-Q2_K.gguf",
    ];

    #[test]
    fn a_tag_names_one_whole_type() {
        let pick = |tag| pick("o/m", &NAMES, Some(tag)).ok();
        assert_eq!(pick("Q4_K"), Some(vec![NAMES[0]]));
        assert_eq!(pick("Q4_K_M"), Some(vec![NAMES[1]]));
        assert_eq!(pick("q8_0"), Some(vec![NAMES[5], NAMES[4]]));
        assert_eq!(pick("a-IQ4_XS.gguf"), Some(vec![NAMES[6]]));
        assert_eq!([pick("F16"), pick("IQ4_XS"), pick("Q2_K")], [None, None, None]);
    }

    #[test]
    fn a_tag_may_name_a_recipe_and_the_plain_file_wins_without_one() {
        let names = [
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "UD-IQ1_S/m-UD-IQ1_S-00001-of-00001.gguf",
            "m.i1-Q6_K.gguf",
            "m-IQ4_XS-imat.gguf",
            "m-qat-Q4_0.gguf",
            "m-Q4_0.gguf",
        ];
        let tags =
            ["Q4_K_M", "ud-q4_k_m", "UD-Q4_K_XL", "UD-IQ1_S", "i1-Q6_K", "IQ4_XS-imat", "qat-Q4_0"];
        for (tag, name) in tags.into_iter().zip(names).chain([("Q4_K_XL", names[2])]) {
            assert_eq!(pick("o/m", &names, Some(tag)).unwrap(), [name]);
        }
        for tag in ["UD-Q4_K", "UD-Q6_K", "UD", "K_XL"] {
            assert!(pick("o/m", &names, Some(tag)).is_err(), "{tag}");
        }
        assert!(pick("o/m", &names, None).unwrap_err().to_string().contains("o/m:UD-Q4_K_XL\n"));
    }

    #[test]
    fn every_listed_choice_can_be_picked() {
        let message = pick("o/m", &NAMES, None).unwrap_err().to_string();
        let tags: Vec<_> = message.lines().filter_map(|line| line.strip_prefix("  o/m:")).collect();
        assert_eq!(tags, ["Q8_0", "a-IQ4_XS", "b-IQ4_XS-imat", "BF16", "q4_k_m", "Q4_K"]);
        assert!(tags.iter().all(|tag| pick("o/m", &NAMES, Some(tag)).is_ok()));
    }
}
