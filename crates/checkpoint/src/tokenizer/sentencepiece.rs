//! SentencePiece's tokenizer.model: a protobuf message, of which a dozen fields matter here.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Value, json};

use super::added_tokens::Listed;
use super::vocabulary::{Algorithm, Kind, Token, Vocabulary};
use crate::config::Config;
use crate::tokenizer::chat::ChatTemplate;
use crate::{Error, ErrorExt, Result, file, json};

pub const FILE: &str = "tokenizer.model";
/// Several times the largest real one.
const MAX_BYTES: u64 = 32 << 20;
/// SentencePiece's own limit.
const MAX_PIECE_BYTES: usize = 8000;

/// Reads the folder's tokenizer.model, with what its side files add and override.
pub fn read(folder: &Path, chat: &ChatTemplate) -> Result<Vocabulary> {
    let path = folder.join(FILE);
    let bytes = file::read(&path, MAX_BYTES)?;
    let mut vocabulary = parse(&bytes).map_err(|why| {
        let problem = format!("is not a SentencePiece model that bloomery reads: {why}");
        Error::file(&path, problem, "fetch it again, or put a tokenizer.json beside it")
    })?;

    let object = json::read_if_present(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    let config = Config::new(&object, "tokenizer_config.json");
    let older = json::read_if_present(&folder.join("added_tokens.json"))?.unwrap_or_default();
    let older = Config::new(&older, "added_tokens.json");
    for text in older.keys() {
        let placed = vocabulary.place(older.required(text)?, Token::new(text, Kind::Added));
        placed.map_err(|problem| older.error(text, problem))?;
    }
    let key = "added_tokens_decoder";
    for (id, added) in config.get::<BTreeMap<usize, Listed>>(key)?.unwrap_or_default() {
        let kind = if added.special { Kind::Control } else { Kind::Added };
        let token =
            Token { strip: [added.lstrip, added.rstrip], ..Token::new(added.content, kind) };
        vocabulary.place(id, token).map_err(|problem| config.error(key, problem))?;
    }
    vocabulary.hide_duplicates();

    let listed = object.get("additional_special_tokens").and_then(Value::as_array);
    let listed =
        listed.into_iter().flatten().filter_map(|t| t.get("content").unwrap_or(t).as_str());
    let special: HashSet<_> =
        listed.chain(chat.special_tokens().values().map(String::as_str)).collect();
    let tokens = vocabulary.tokens.iter_mut().filter(|token| token.kind != Kind::Unknown);
    tokens
        .filter(|token| special.contains(&*token.text))
        .for_each(|token| token.kind = Kind::Control);
    vocabulary.name_special_tokens(chat);
    // The defaults of Llama's and InternLM2's tokenizer classes.
    vocabulary.add_bos = config.get("add_bos_token")?.unwrap_or(true);
    vocabulary.add_eos = config.get("add_eos_token")?.unwrap_or(false);
    Ok(vocabulary)
}

/// Field numbers are those of sentencepiece_model.proto.
fn parse(bytes: &[u8]) -> Result<Vocabulary, &'static str> {
    let model = Message::parse(bytes)?;
    let section = |number| Message::parse(model.bytes(number).last().unwrap_or_default());
    let (trainer, normalizer) = (section(2)?, section(3)?);
    // A file cut off between two pieces is still a valid message.
    if model.bytes(1).next().is_none() || model.bytes(3).next().is_none() {
        return Err("it has no pieces or no normalizer");
    }
    if trainer.flag(24, false) || !normalizer.flag(5, true) {
        return Err("it does not mark spaces with a leading ▁");
    }
    let algorithm = match trainer.number(3).unwrap_or(1) {
        1 => Algorithm::Unigram,
        2 => Algorithm::Scores,
        _ => return Err("it is neither BPE nor unigram"),
    };
    let mut vocabulary = Vocabulary::new(algorithm);
    for piece in model.bytes(1) {
        let piece = Message::parse(piece)?;
        let text = str::from_utf8(piece.bytes(1).last().unwrap_or_default());
        let kind = match piece.number(3).unwrap_or(1) {
            4 => Kind::Symbol,
            code => Kind::from_code(code).ok_or("a piece has an unknown type")?,
        };
        let token = Token::new(text.map_err(|_| "a piece is not UTF-8")?, kind);
        if token.text.len() > MAX_PIECE_BYTES {
            return Err("a piece is over 8000 bytes");
        }
        let score = f32::from_bits(piece.number(2).unwrap_or(0) as u32);
        vocabulary.tokens.push(Token { score, ..token });
    }
    for (name, field, default) in [("unk", 40, 0), ("bos", 41, 1), ("eos", 42, 2)] {
        // An absent token has the id -1.
        let id = trainer.number(field).unwrap_or(default) as usize;
        vocabulary.special.extend((id < vocabulary.tokens.len()).then_some((name, id)));
    }
    vocabulary.space_prefix = normalizer.flag(3, true);
    if let Some(map) = normalizer.bytes(2).last().filter(|map| !map.is_empty()) {
        vocabulary.normalizers.push(character_map(map).ok_or("its character map is damaged")?);
    }
    if normalizer.flag(4, true) {
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"Regex": from}, "content": to});
        vocabulary.normalizers.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
    }
    Ok(vocabulary)
}

fn character_map(map: &[u8]) -> Option<Value> {
    // It starts with the size of its trie, which the library would allocate unchecked.
    let (size, rest) = map.split_first_chunk()?;
    rest.get(..u32::from_le_bytes(*size) as usize).filter(|trie| trie.len() >= 1024)?;
    serde_json::to_value(tokenizers::normalizers::Precompiled::from(map).ok()?).ok()
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

struct Message<'a>(Vec<(u64, Field<'a>)>);

impl<'a> Message<'a> {
    fn parse(mut bytes: &'a [u8]) -> Result<Self, &'static str> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            fields.push(next_field(&mut bytes).ok_or("it is cut off, or is not a protobuf")?);
        }
        Ok(Self(fields))
    }

    fn bytes(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |field| match *field {
            (own, Field::Bytes(bytes)) if own == number => Some(bytes),
            _ => None,
        })
    }

    fn number(&self, number: u64) -> Option<u64> {
        self.0.iter().rev().find_map(|field| match *field {
            (own, Field::Number(value)) if own == number => Some(value),
            _ => None,
        })
    }

    fn flag(&self, number: u64, default: bool) -> bool {
        self.number(number).map_or(default, |value| value != 0)
    }
}

/// A field starts with its number and, in the low three bits, how its value is stored.
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let tag = varint(bytes)?;
    let little_endian = |bytes: &[u8]| bytes.iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
    let field = match tag & 7 {
        0 => Field::Number(varint(bytes)?),
        1 => Field::Number(little_endian(bytes.split_off(..8)?)),
        2 => {
            let length = usize::try_from(varint(bytes)?).ok()?;
            Field::Bytes(bytes.split_off(..length)?)
        }
        5 => Field::Number(little_endian(bytes.split_off(..4)?)),
        _ => return None,
    };
    Some((tag >> 3, field))
}

/// Seven bits a byte, lowest first; a set top bit means that more follow.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..=last)?.iter().rfold(0, |n, &byte| n << 7 | u64::from(byte & 0x7f)))
}
