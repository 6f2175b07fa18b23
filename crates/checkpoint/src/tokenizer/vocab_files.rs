//! Byte-level BPE as transformers' slow tokenizers save it: vocab.json, merges.txt and the added
//! tokens. No file says how text is split, so that follows from the tokenizer's class.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::CONFIG;
use super::added_tokens::Listed;
use super::splitter::Splitter;
use super::vocabulary::{Algorithm, Kind, SPECIAL, Token, Vocabulary};
use crate::config::Config;
use crate::json::{self, Object};
use crate::{Error, ErrorExt, Result, file};

pub const FILE: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const ADDED: &str = "added_tokens.json";
const DECODER: &str = "added_tokens_decoder";
const END_OF_TEXT: &str = "<|endoftext|>";
/// Four times those of the largest real tokenizer.
const MAX_MERGES: usize = 1 << 21;
/// The words that may have been put into a vocabulary by hand. GPT-2's and Qwen2's have none.
const MAX_UNMERGED: usize = 1024;
/// In the order in which transformers numbers those that the vocabulary lacks.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Class {
    name: &'static str,
    /// The families that have it by default.
    model_types: &'static [&'static str],
    splitter: &'static str,
    composes_accents: bool,
    /// The special tokens that are [`END_OF_TEXT`] by default.
    defaults: [&'static str; 3],
}

static CLASSES: [Class; 2] = [
    Class {
        name: "GPT2Tokenizer",
        model_types: &["gpt2"],
        splitter: "gpt-2",
        composes_accents: false,
        defaults: ["bos_token", "eos_token", "unk_token"],
    },
    Class {
        name: "Qwen2Tokenizer",
        model_types: &["qwen2", "qwen3", "qwen3_moe"],
        splitter: "qwen2",
        composes_accents: true,
        defaults: ["eos_token", "unk_token", "pad_token"],
    },
];

/// The class that reads the folder's vocab.json, or why none does.
pub fn class(folder: &Path, model_type: &str) -> Result<Result<&'static Class, String>> {
    if folder.join(MERGES).symlink_metadata().is_err() {
        return Ok(Err(format!("there is no {MERGES}")));
    }
    let mut stated = None::<String>;
    for file in ["config.json", CONFIG] {
        let object = json::read_if_present(&folder.join(file))?.unwrap_or_default();
        stated = Config::new(&object, file).get("tokenizer_class")?.or(stated);
    }
    // transformers overrules the class that a Qwen2 names.
    let stated = stated.filter(|_| model_type != "qwen2");
    let found = CLASSES.iter().find(|class| match &stated {
        Some(name) => name.trim_end_matches("Fast") == class.name,
        None => class.model_types.contains(&model_type),
    });
    let known = CLASSES.each_ref().map(|class| class.name).join(" or ");
    let stated = stated.as_deref().unwrap_or("not stated");
    Ok(found.ok_or(format!("`tokenizer_class` is {stated}, expected {known}")))
}

pub fn read(folder: &Path, model_type: &str) -> Result<Option<Vocabulary>> {
    let Ok(class) = class(folder, model_type)? else { return Ok(None) };
    let mut settings = json::read_if_present(&folder.join(CONFIG))?.unwrap_or_default();
    // This list replaced two older files, which transformers reads only where it is absent.
    let is_older = settings.get(DECODER).is_none_or(Value::is_null);
    let older = |name| match is_older {
        true => json::read_if_present(&folder.join(name)).map(Option::unwrap_or_default),
        false => Ok(Object::new()),
    };
    settings.extend(older("special_tokens_map.json")?);
    for key in class.defaults {
        settings.entry(key).or_insert(END_OF_TEXT.into());
    }
    let config = Config::new(&settings, CONFIG);

    let mut tokens = Tokens::read(&folder.join(FILE))?;
    let splitter = Splitter::named(class.splitter).expect("one of the splitters");
    let algorithm = Algorithm::Merges(splitter, read_merges(&folder.join(MERGES), &tokens.ids)?);
    let special = special_tokens(&config)?;
    let (older, mut listed) = (older(ADDED)?, BTreeMap::<usize, Listed>::new());
    for text in older.keys() {
        let token = Listed { content: text.clone(), ..Listed::default() };
        listed.insert(Config::new(&older, ADDED).required(text)?, token);
    }
    listed.extend(config.get::<BTreeMap<usize, Listed>>(DECODER)?.unwrap_or_default());
    let is_special: HashSet<_> = special.iter().map(|(_, own)| &own.content).collect();
    let path = folder.join(if is_older { ADDED } else { CONFIG });
    for (id, mut token) in listed {
        token.special |= is_special.contains(&token.content);
        tokens.add(Some(id), token, &path)?;
    }
    for (key, token) in special {
        let id = tokens.add(None, token, &path)?;
        let role = SPECIAL.into_iter().find(|&role| key.strip_suffix("_token") == Some(role));
        tokens.vocabulary.special.extend(role.map(|role| (role, id)));
    }
    let adds = |key, role| {
        let stated = config.get(key)?.unwrap_or(false);
        Ok::<_, Error>(stated && tokens.vocabulary.special.contains_key(role))
    };
    Ok(Some(Vocabulary {
        algorithm,
        add_bos: adds("add_bos_token", "bos")?,
        add_eos: adds("add_eos_token", "eos")?,
        space_prefix: config.get("add_prefix_space")?.unwrap_or(false),
        normalizers: Vec::from_iter(class.composes_accents.then(|| json!({"type": "NFC"}))),
        ..tokens.vocabulary
    }))
}

/// Each special token that `config` names, with its key.
fn special_tokens<'a>(config: &Config<'a>) -> Result<Vec<(&'a str, Listed)>> {
    let own = config.keys().filter(|key| key.ends_with("_token") && !ROLES.contains(key));
    let keys =
        ROLES.into_iter().chain(own).chain(["extra_special_tokens", "additional_special_tokens"]);
    let mut found = Vec::new();
    for (key, value) in keys.filter_map(|key| Some((key, config.raw(key)?))) {
        let values = match value {
            Value::Array(all) => all.iter().collect(),
            Value::Object(all) if !all.contains_key("content") => all.values().collect(),
            Value::Bool(_) => Vec::new(),
            one => vec![one],
        };
        for value in values {
            let token = match value.as_str() {
                Some(text) => Listed { content: text.into(), ..Listed::default() },
                None => Listed::deserialize(value)
                    .map_err(|cause| config.error(key, format!("is not a token: {cause}")))?,
            };
            if !token.content.is_empty() {
                found.push((key, Listed { special: true, ..token }));
            }
        }
    }
    Ok(found)
}

fn read_merges(path: &Path, ids: &HashMap<String, usize>) -> Result<Vec<String>> {
    let text = file::read_text(path, file::MAX_TEXT_BYTES)?;
    let lines = (1..).zip(text.lines().map(str::trim_ascii));
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with("#version"));
    let mut merges = Vec::new();
    for (number, line) in lines {
        let is_known = line.split_once(' ').is_some_and(|(left, right)| {
            [left, right, &[left, right].concat()].iter().all(|&text| ids.contains_key(text))
        });
        if !is_known {
            let problem =
                format!("has a line {number} that does not join two tokens of {FILE} into a third");
            return Err(Error::file(path, problem, "fetch both files again, from the same model"));
        }
        if merges.len() == MAX_MERGES {
            let problem = format!("has over {MAX_MERGES} merges");
            return Err(Error::file(path, problem, "check that this is the right file"));
        }
        merges.push(line.to_owned());
    }
    // Each token of several characters comes from a merge, apart from markers such as `<s>`.
    let is_merged = |text: &&String| text.chars().nth(1).is_some() && !text.starts_with(['<', '[']);
    let needed = ids.keys().filter(is_merged).count();
    if needed.saturating_sub(merges.len()) > MAX_UNMERGED.min(needed / 2) {
        let problem = format!("has {} merges, and {FILE} has {needed} merged tokens", merges.len());
        return Err(Error::file(path, problem, "it may be cut short; fetch it again"));
    }
    Ok(merges)
}

/// A vocabulary that is being filled, with the id of each text.
struct Tokens {
    vocabulary: Vocabulary,
    ids: HashMap<String, usize>,
}

impl Tokens {
    fn read(path: &Path) -> Result<Self> {
        let object = json::read(path)?;
        if object.is_empty() {
            return Err(Error::file(path, "has no tokens", "fetch it again"));
        }
        let mut this = Self { vocabulary: Vocabulary::new(Algorithm::Scores), ids: HashMap::new() };
        for text in object.keys() {
            let id = Config::new(&object, FILE).required(text)?;
            this.put(id, Token::new(text, Kind::Normal), path)?;
        }
        Ok(this)
    }

    fn put(&mut self, id: usize, token: Token, path: &Path) -> Result<()> {
        let refuse = |problem| Error::file(path, problem, "use the files of one tokenizer");
        if let Some(other) = self.vocabulary.tokens.get(id)
            && other.kind != Kind::Unused
            && other.text != token.text
        {
            return Err(refuse(format!(
                "gives {:?} the id {id}, which is that of {:?}",
                token.text, other.text
            )));
        }
        self.ids.insert(token.text.clone(), id);
        self.vocabulary.place(id, token).map_err(refuse)
    }

    /// Makes an added token of `listed`, unless it is one. A text that has an id keeps it, and any
    /// other gets the `stated` one or the next.
    fn add(&mut self, stated: Option<usize>, listed: Listed, path: &Path) -> Result<usize> {
        let (known, all) = (self.ids.get(&listed.content).copied(), &self.vocabulary.tokens);
        let id = known.or(stated).unwrap_or(all.len());
        if known.is_some() && all[id].kind.is_added() {
            return Ok(id);
        }
        let token = Token {
            strip: [listed.lstrip, listed.rstrip],
            single_word: listed.single_word,
            normalized: listed.normalized.unwrap_or(!listed.special),
            ..Token::new(listed.content, if listed.special { Kind::Control } else { Kind::Added })
        };
        self.put(id, token, path).map(|()| id)
    }
}
