//! Picks modules by exact name, regex or class, with the precedence of compressed-tensors.

use std::collections::BTreeMap;

use fancy_regex::Regex;

use crate::system::pattern::{compile, matches};
use crate::{Class, Error, Result};

/// The classes of the supported families that hold no quantizable weight of their own.
const OTHER_CLASSES: [&str; 14] = [
    "LayerNorm",
    "Conv2d",
    "SparseMoeBlock",
    "TopKRouter",
    "Experts",
    "RMSNorm",
    "Attention",
    "MLP",
    "DecoderLayer",
    "RotaryEmbedding",
    "Model",
    "ForCausalLM",
    "ModuleList",
    "SiLU",
];
const CLASS_PREFIXES: [&str; 11] = [
    "",
    "Llama",
    "Mistral",
    "Mixtral",
    "InternLM2",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Gemma3",
    "Phi3",
    "GPT2",
];

/// A list of targets, each with a value such as the config group that it belongs to.
pub struct Targets<T = ()> {
    // Among several matches of one kind, the one whose text sorts first wins.
    names: BTreeMap<String, T>,
    patterns: BTreeMap<String, (Regex, T)>,
    classes: BTreeMap<String, T>,
}

impl Targets {
    pub fn of(targets: &[String]) -> Result<Self> {
        Self::new(targets.iter().map(|target| (target.clone(), ())))
    }
}

impl<T> Targets<T> {
    /// A target that is listed twice keeps its last value.
    pub fn new(targets: impl IntoIterator<Item = (String, T)>) -> Result<Self> {
        let mut all =
            Self { names: BTreeMap::new(), patterns: BTreeMap::new(), classes: BTreeMap::new() };
        for (target, value) in targets {
            if let Some(pattern) = target.strip_prefix("re:") {
                let regex = compile(pattern)?;
                all.patterns.insert(target, (regex, value));
            } else if target.starts_with(char::is_uppercase) && !target.contains('.') {
                check_class(&target)?;
                all.classes.insert(target, value);
            } else {
                all.names.insert(target, value);
            }
        }
        Ok(all)
    }

    /// The winning target's value for a module that goes by any of `names`.
    pub fn find(&self, names: &[&str], class: Class) -> Result<Option<&T>> {
        if let Some(value) = names.iter().find_map(|&name| self.names.get(name)) {
            return Ok(Some(value));
        }
        for (regex, value) in self.patterns.values() {
            if matches(regex, names)? {
                return Ok(Some(value));
            }
        }
        let lineage: &[&str] = match class {
            Class::Embedding => &["Embedding", "Module"],
            Class::Linear => &["Linear", "LinearBase", "Module"],
            _ => &["Module"],
        };
        Ok(lineage.iter().find_map(|&class| self.classes.get(class)))
    }
}

fn check_class(class: &str) -> Result<()> {
    let mut bare = CLASS_PREFIXES.iter().filter_map(|prefix| class.strip_prefix(prefix));
    if ["Embedding", "Linear", "LinearBase", "Module"].contains(&class)
        || bare.any(|name| OTHER_CLASSES.contains(&name))
    {
        return Ok(());
    }
    Err(Error::unsupported(
        format!("the module class `{class}` as a target"),
        "use `Linear`, `Embedding`, a module's full name, or `re:PATTERN`",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const Q: &str = "model.layers.10.self_attn.q_proj";

    fn winner(targets: &[&str], name: &str, class: Class) -> Option<usize> {
        let targets = Targets::new(targets.iter().map(|t| t.to_string()).zip(0..)).unwrap();
        targets.find(&[name], class).unwrap().copied()
    }

    #[test]
    fn a_name_beats_a_regex_which_beats_a_class() {
        assert_eq!(winner(&["Linear", Q, "re:.*"], Q, Class::Linear), Some(1));
        assert_eq!(winner(&["Linear", "re:.*", "Module"], Q, Class::Linear), Some(1));
    }

    #[test]
    fn the_regex_that_sorts_first_wins() {
        assert_eq!(winner(&["re:model", "re:.*q_proj", "re:m"], Q, Class::Linear), Some(1));
    }

    #[test]
    fn a_regex_is_anchored_at_the_start_only() {
        assert_eq!(winner(&["re:q_proj", "re:x|q_proj", "q_proj"], Q, Class::Linear), None);
        assert_eq!(winner(&["re:model.layers.1"], Q, Class::Linear), Some(0));
        assert_eq!(winner(&["re:(?!.*q_proj)", "re:(?=.*q_proj)"], Q, Class::Linear), Some(1));
    }

    #[test]
    fn linear_never_matches_an_embedding() {
        let name = "model.embed_tokens";
        assert_eq!(winner(&["Linear"], name, Class::Embedding), None);
        assert_eq!(winner(&["Linear", "Embedding"], name, Class::Embedding), Some(1));
    }

    #[test]
    fn an_unknown_class_is_refused_by_name() {
        let error = Targets::of(&["Conv1D".into()]).err().unwrap();
        assert!(error.to_string().contains("`Conv1D`"));
    }
}
