//! The `tokenizer.*` keys of a GGUF file, both ways.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::architecture::Architecture;
use super::header::float;
use crate::config::Config;
use crate::json::Object;
use crate::tokenizer::splitter::{SPLITTERS, Splitter};
use crate::tokenizer::vocabulary::{Algorithm, Kind, Token, Vocabulary};
use crate::tokenizer::{Gaps, Tokenizer, chat};
use crate::{Result, some_of};

const TOKENS: &str = "tokenizer.ggml.tokens";
/// The default template. Each other one has its name after this, and is listed in the next key.
const TEMPLATE: &str = "tokenizer.chat_template";
const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";
const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const SCORES: &str = "tokenizer.ggml.scores";
const TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
/// BPE on characters, by a list of merges.
const GEMMA4: &str = "gemma4";
pub const NAME: &str = "general.name";

pub const BOS: &str = "tokenizer.ggml.bos_token_id";
pub const PAD: &str = "tokenizer.ggml.padding_token_id";
/// The ids that end a reply: of the sequence, of a turn, and of a message.
pub const ENDS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// Each special token, its key, and its id in a SentencePiece vocabulary that does not say.
const SPECIAL: [(&str, &str, Option<usize>); 4] = [
    ("bos", BOS, Some(1)),
    ("eos", ENDS[0], Some(2)),
    ("unk", "tokenizer.ggml.unknown_token_id", Some(0)),
    ("pad", PAD, None),
];

/// GGUF has no key for tokens that swallow the space after them. llama.cpp makes all added tokens
/// but these do so if the model's name says Phi-3, and fails to load if one of these is missing.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

fn names_phi3(name: &str) -> bool {
    ["phi-3", "phi3"].iter().any(|phi| name.to_lowercase().contains(phi))
}

fn strips_in_phi3(token: &Token) -> [bool; 2] {
    [false, token.kind.is_added() && !PHI3_UNSTRIPPED.contains(&token.text.as_str())]
}

pub fn read(keys: &Config) -> Result<Option<Vocabulary>> {
    let ids_hint = "token ids still work: pass them with `--ids`";
    let model = keys.get::<String>(MODEL)?;
    let (algorithm, adds_bos) = match model.as_deref() {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some("llama" | GEMMA4) => (Algorithm::Scores, true),
        Some("gpt2") => {
            let splitter = keys.get::<String>(PRE)?.and_then(|name| Splitter::named(&name));
            let known = SPLITTERS.each_ref().map(|splitter| splitter.names[0]).join(", ");
            let splitter = splitter.ok_or_else(|| {
                keys.unsupported(PRE, format!("bloomery knows {known}; {ids_hint}"))
            })?;
            (Algorithm::Merges(splitter, keys.get(MERGES)?.unwrap_or_default()), splitter.adds_bos)
        }
        Some(_) => return Err(keys.unsupported(MODEL, ids_hint)),
    };
    let (by_score, is_gemma4) =
        (model.as_deref() == Some("llama"), model.as_deref() == Some(GEMMA4));
    let mut vocabulary = Vocabulary { is_gguf: true, ..Vocabulary::new(algorithm) };
    let texts: Vec<String> = keys.required(TOKENS)?;
    let scores = keys.get(SCORES)?.unwrap_or_else(|| vec![0f32; texts.len()]);
    let types = keys.get(TYPES)?.unwrap_or_else(|| vec![Kind::Normal as u64; texts.len()]);
    for (key, length) in [(SCORES, scores.len()), (TYPES, types.len())] {
        if length != texts.len() {
            return Err(keys.error(key, format!("has {length} entries for {} tokens", texts.len())));
        }
    }
    let is_phi3 = keys.get::<String>(NAME)?.is_some_and(|name| names_phi3(&name));
    for ((text, score), code) in texts.into_iter().zip(scores).zip(types) {
        let mut token = Token::new(text, Kind::from_code(code).unwrap_or(Kind::Unused));
        // llama.cpp makes a special token of each that it stops at, however the file types it.
        if token.kind == Kind::Normal && token.ends_a_reply() {
            token.kind = Kind::Control;
        }
        let strip = if is_phi3 { strips_in_phi3(&token) } else { token.strip };
        vocabulary.tokens.push(Token { score, strip, ..token });
    }
    vocabulary.hide_duplicates();
    for (name, key, default) in SPECIAL {
        // Writers use u32::MAX for a token that there is not.
        let id = keys.get::<usize>(key)?.or(default.filter(|_| by_score));
        vocabulary
            .special
            .extend(id.filter(|&id| id < vocabulary.tokens.len()).map(|id| (name, id)));
    }
    vocabulary.ranked_merges = is_gemma4.then(|| keys.required(MERGES)).transpose()?;
    // llama.cpp overrules a Gemma 4 file that says otherwise.
    vocabulary.add_bos = keys.get(ADD_BOS)?.unwrap_or(adds_bos) || is_gemma4;
    vocabulary.add_eos = keys.get(ADD_EOS)?.unwrap_or(false);
    vocabulary.space_prefix = by_score && keys.get(SPACE_PREFIX)?.unwrap_or(true);
    Ok(Some(vocabulary))
}

/// The chat templates, by name.
pub fn templates(keys: &Config) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for key in keys.keys() {
        let name = match key.strip_prefix(TEMPLATE) {
            Some("") => Some(chat::DEFAULT),
            rest => rest.and_then(|rest| rest.strip_prefix('.')),
        };
        if let Some(name) = name {
            found.insert(name.to_owned(), keys.required(key)?);
        }
    }
    Ok(found)
}

/// States that there is no vocabulary.
pub fn write_none(metadata: &mut Object) {
    metadata.insert(MODEL.into(), "none".into());
}

/// Writes `tokenizer` for an embedding of `rows` rows, or says why GGUF cannot hold it at all.
pub fn write(
    tokenizer: &Tokenizer,
    architecture: Architecture,
    rows: usize,
    metadata: &mut Object,
    gaps: &mut Gaps,
) -> Result<(), String> {
    let mut vocabulary = tokenizer.vocabulary(gaps)?;
    if matches!(vocabulary.algorithm, Algorithm::Unigram) {
        return Err("it is a unigram model".into());
    }
    let beyond = vocabulary.tokens.iter().skip(rows).filter(|token| token.kind != Kind::Unused);
    let beyond: Vec<_> = beyond.map(|token| &token.text).collect();
    if vocabulary.tokens.iter().skip(rows).any(|token| token.kind == Kind::Normal) {
        return Err(format!("it has more tokens than the embedding's {rows} rows"));
    }
    if !beyond.is_empty() {
        gaps.corners
            .push(format!("tokens with no embedding are left out: {}", some_of(&beyond, 3)));
    }
    vocabulary.tokens.truncate(rows);
    vocabulary.pad_to(rows);
    find_corners(&vocabulary, gaps);
    name_for_stripping(&vocabulary, metadata, gaps);

    let mut put = |key: &str, value: Value| metadata.insert(key.into(), value);
    let tokens = || vocabulary.tokens.iter();
    if let Algorithm::Merges(splitter, merges) = &vocabulary.algorithm {
        put(MODEL, "gpt2".into());
        put(PRE, splitter.names[0].into());
        put(MERGES, json!(merges));
        put(TOKENS, tokens().map(|token| token.text.as_str()).collect());
    } else if let Some(merges) =
        gemma4_merges(&vocabulary).filter(|_| architecture == Architecture::Gemma4)
    {
        put(MODEL, GEMMA4.into());
        put(MERGES, json!(merges));
        put(SPACE_PREFIX, false.into());
        put(TOKENS, tokens().map(|token| token.text.as_str()).collect());
    } else {
        // llama.cpp looks for added tokens before it marks spaces.
        let text = |token: &Token| match token.kind {
            Kind::Symbol | Kind::Added => token.text.replace('▁', " "),
            _ => token.text.clone(),
        };
        put(MODEL, "llama".into());
        put(PRE, "default".into());
        put(SPACE_PREFIX, vocabulary.space_prefix.into());
        put(
            SCORES,
            tokens()
                .map(|token| float(if token.score.is_finite() { token.score } else { f32::MIN }))
                .collect(),
        );
        put(TOKENS, tokens().map(text).collect());
    }
    let code = |kind| if kind == Kind::Symbol { Kind::Added } else { kind } as u32;
    put(TYPES, tokens().map(|token| code(token.kind)).collect());
    put(ADD_BOS, vocabulary.add_bos.into());
    put(ADD_EOS, vocabulary.add_eos.into());
    for (name, key, _) in SPECIAL {
        if let Some(&id) = vocabulary.special.get(name).filter(|&&id| id < rows) {
            put(key, id.into());
        }
    }
    if let Some(template) = tokenizer.chat_template() {
        put(TEMPLATE, template.into());
    }
    let named = tokenizer.named_templates();
    for (name, template) in named {
        put(&format!("{TEMPLATE}.{name}"), template.as_str().into());
    }
    if !named.is_empty() {
        put(TEMPLATE_NAMES, named.keys().map(String::as_str).collect());
    }
    Ok(())
}

/// The merges, if llama.cpp's tokenizer for Gemma 4 can run them. It always adds a BOS, and merges
/// no line break with anything else.
fn gemma4_merges(vocabulary: &Vocabulary) -> Option<&[String]> {
    let mixes = |merge: &String| merge.contains('\n') && merge.contains(|c| c != '\n' && c != ' ');
    let merges = vocabulary.ranked_merges.as_deref()?;
    (vocabulary.add_bos && !vocabulary.space_prefix && !merges.iter().any(mixes)).then_some(merges)
}

fn find_corners(vocabulary: &Vocabulary, gaps: &mut Gaps) {
    for step in &vocabulary.normalizers {
        // Every Qwen has this one, and nearly all text is composed already.
        if step["type"] == "NFC" {
            gaps.corners
                .push("llama.cpp does not compose accents (NFC) before it tokenizes".into());
        } else {
            gaps.losses.push(format!("llama.cpp would skip the normalizer {}", step["type"]));
        }
    }
    if vocabulary.space_prefix && matches!(vocabulary.algorithm, Algorithm::Merges(..)) {
        gaps.losses.push("llama.cpp would skip the space that `add_prefix_space` adds".into());
    }
    if vocabulary.tokens.iter().any(|token| token.single_word) {
        gaps.corners.push("llama.cpp finds `single_word` tokens inside words too".into());
    }
    let has = |kind| vocabulary.tokens.iter().any(|token| token.kind == kind);
    if vocabulary.space_prefix && has(Kind::Symbol) {
        gaps.corners.push("llama.cpp puts a space after each user-defined symbol".into());
    }
    if matches!(vocabulary.algorithm, Algorithm::Scores) && !has(Kind::Byte) {
        gaps.corners.push("with no byte tokens, llama.cpp fails on an unknown character".into());
    }
}

/// Makes the model's name say Phi-3 exactly when its tokens strip as Phi-3's do.
fn name_for_stripping(vocabulary: &Vocabulary, metadata: &mut Object, gaps: &mut Gaps) {
    let tokens = || vocabulary.tokens.iter();
    let strips = tokens().any(|token| token.strip != [false; 2]);
    let as_phi3 = strips
        && tokens().all(|token| token.strip == strips_in_phi3(token))
        && PHI3_UNSTRIPPED.iter().chain(&["</s>"]).all(|text| vocabulary.id(text).is_some());
    let name = metadata.get(NAME).and_then(Value::as_str).unwrap_or_default();
    match (as_phi3, names_phi3(name)) {
        (true, false) => drop(metadata.insert(NAME.into(), format!("{name} (Phi-3)").into())),
        (false, true) => drop(metadata.shift_remove(NAME)),
        _ => {}
    }
    if strips && !as_phi3 {
        gaps.corners.push("llama.cpp keeps the whitespace that some added tokens swallow".into());
    }
}
