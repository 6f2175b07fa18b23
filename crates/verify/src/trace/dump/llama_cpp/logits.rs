//! `llama-debug --save-logits`: the last token's logits as raw f32 in `NAME.bin`, and the prompt
//! as raw i32 in `NAME-tokens.bin`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::container::map_file;
use bloomery_checkpoint::internal::{Dtype, Role, Tensor};
use bloomery_checkpoint::{FloatType, Model};

use crate::Result;
use crate::trace::dump::{COPY_AGAIN, Kind, refuse};
use crate::trace::{IDS, Trace};

const TOKENS: &str = "-tokens.bin";
const MIN_VOCABULARY: usize = 32;
/// Other bytes read as f32 soon leave this range.
const MAGNITUDES: std::ops::Range<f32> = 1e-12..1e5;

pub fn is_file(name: &str) -> bool {
    name.starts_with("llamacpp-") && name.ends_with(TOKENS)
}

/// The logits file, if `path` is either of a pair, or holds nothing but likely logits.
pub fn find(path: &Path, bytes: &[u8]) -> Option<PathBuf> {
    let stem = path.file_name()?.to_str().and_then(|name| name.strip_suffix(TOKENS));
    if let Some(stem) = stem {
        return Some(path.with_file_name(format!("{stem}.bin")));
    }
    let (values, rest) = bytes.as_chunks();
    let mut values = values.iter().map(|&value| f32::from_le_bytes(value).abs());
    let likely = rest.is_empty()
        && values.len() >= MIN_VOCABULARY
        && values.all(|x| MAGNITUDES.contains(&x));
    (likely || tokens_of(path).is_some()).then(|| path.to_owned())
}

fn tokens_of(logits: &Path) -> Option<PathBuf> {
    let stem = logits.file_name()?.to_str()?.strip_suffix(".bin")?;
    Some(logits.with_file_name(format!("{stem}{TOKENS}"))).filter(|path| path.is_file())
}

pub fn open(path: &Path) -> Result<Trace> {
    let read = |path: &Path, dtype| -> Result<Tensor> {
        let bytes = map_file(path)?;
        if bytes.is_empty() || !bytes.len().is_multiple_of(4) {
            let problem = format!("is cut off: its {} bytes are not a row of {dtype}", bytes.len());
            return Err(refuse(path, problem, COPY_AGAIN));
        }
        Ok(Tensor::new(dtype, &[1, bytes.len() / 4], bytes))
    };
    let mut tensors = BTreeMap::from([(Role::HEAD.to_owned(), read(path, Dtype::F32)?)]);
    if let Some(tokens) = tokens_of(path) {
        tensors.insert(IDS.into(), read(&tokens, Dtype::I32)?);
    }
    let mut trace = Trace::of_dump(path, "llama.cpp", tensors, |_| None)?;
    (trace.dtype, trace.origin.kind) = (Some(FloatType::F16), Kind::LlamaLogits);
    Ok(trace)
}

/// The file does not state its length, so only the model shows that it is whole.
pub fn check_width(trace: &Trace, model: &Model) -> Result<()> {
    let found = trace.has(Role::HEAD).then(|| trace.tensor(Role::HEAD)).transpose()?;
    match (found.map(|logits| logits.shape[1]), model.settings.vocab_size) {
        (Some(found), expected) if found != expected => Err(trace.error(
            format!("has {found} logits, where the model has {expected}"),
            "the file is cut off, or comes from another model",
        )),
        _ => Ok(()),
    }
}
