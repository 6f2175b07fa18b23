//! The pre-tokenizers of byte-level BPE. tokenizer.json spells each out; GGUF only names it.

use serde_json::{Value, json};

pub struct Splitter {
    /// Its names in `tokenizer.ggml.pre`. The first is the one written.
    pub names: &'static [&'static str],
    /// Each pattern splits further what the one before left.
    patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, whatever the merges say.
    pub ignore_merges: bool,
    /// What a file means that does not say whether to add a BOS.
    pub adds_bos: bool,
}

const DIGIT: &str = r"\p{N}";
/// The pattern that is built into the `ByteLevel` step.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const CL100K: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##,
];
const KIMI_K2: &str = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const fn splitter(names: &'static [&'static str], patterns: &'static [&'static str]) -> Splitter {
    Splitter { names, patterns, ignore_merges: false, adds_bos: false }
}

const fn whole_words(splitter: Splitter) -> Splitter {
    Splitter { ignore_merges: true, adds_bos: true, ..splitter }
}

pub static SPLITTERS: [Splitter; 11] = [
    splitter(&["gpt-2", "phi-2", "mpt", "olmo"], &[GPT2]),
    splitter(&["smollm", "starcoder", "refact", "command-r", "exaone"], &[DIGIT, GPT2]),
    whole_words(splitter(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[CL100K])),
    splitter(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[CL100K]),
    splitter(&["qwen2", "deepseek-r1-qwen", "stablelm2"], &[QWEN2]),
    whole_words(splitter(&["tekken", "pixtral"], &[TEKKEN])),
    splitter(&["gpt-4o"], &[O200K]),
    Splitter { ignore_merges: true, ..splitter(&["glm4"], &[CL100K]) },
    splitter(&["qwen35"], &[QWEN35]),
    splitter(&["deepseek-v3"], &DEEPSEEK_V3),
    splitter(&["kimi-k2"], &[KIMI_K2]),
];

impl Splitter {
    pub fn named(name: &str) -> Option<&'static Self> {
        SPLITTERS.iter().find(|splitter| splitter.names.contains(&name))
    }

    /// The one that these steps of a tokenizer.json amount to.
    pub fn matching(steps: &[&Value], ignore_merges: bool) -> Option<&'static Self> {
        let mut patterns = Vec::new();
        for step in steps {
            // Where a pattern matches all of any text, keeping its matches is the same as isolating them.
            let behavior = (step["behavior"].as_str(), step["invert"] == true);
            let isolates = matches!(behavior, (Some("Isolated"), _) | (Some("Removed"), true));
            match step["type"].as_str()? {
                "ByteLevel" if step["add_prefix_space"] == true => return None,
                "ByteLevel" => patterns.extend((step["use_regex"] != false).then_some(GPT2)),
                "Digits" if step["individual_digits"] == true => patterns.push(DIGIT),
                "Split" if isolates => patterns.push(step["pattern"]["Regex"].as_str()?),
                _ => return None,
            }
        }
        // DeepSeek's file has the line breaks themselves.
        let escaped = |pattern: &str| pattern.replace('\r', r"\r").replace('\n', r"\n");
        let patterns: Vec<_> = patterns.into_iter().map(escaped).collect();
        let fitting = SPLITTERS.iter().filter(|splitter| splitter.patterns == patterns);
        fitting.min_by_key(|splitter| splitter.ignore_merges != ignore_merges)
    }

    /// Its `pre_tokenizer` in a tokenizer.json.
    pub fn to_json(&self, space_prefix: bool) -> Value {
        let splits = self.patterns.iter().filter(|&&pattern| pattern != GPT2);
        let mut steps: Vec<_> = splits.map(|pattern| isolate(pattern)).collect();
        let mut bytes = byte_level(self.patterns.contains(&GPT2));
        bytes["add_prefix_space"] = space_prefix.into();
        steps.push(bytes);
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

pub fn isolate(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

pub fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}
