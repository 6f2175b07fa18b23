//! The head of a GGUF file, versions 2 and 3, little-endian:
//!
//! ```text
//! "GGUF"  version: u32  tensors: u64  keys: u64
//! each key     name  type: u32  value            (a string is its u64 length, then UTF-8)
//! each tensor  name  axes: u32  lengths: u64...  type: u32  offset: u64
//! the data, from the next multiple of `general.alignment`
//! ```
//!
//! Metadata is held as JSON, so that it is read like any config.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::Type;
use crate::json::Object;
use crate::{Error, ErrorExt, Result};

pub const MAGIC: &[u8; 4] = b"GGUF";
pub const DEFAULT_ALIGNMENT: usize = 32;
/// Four times the tokens, scores, types and merges of the largest real vocabulary.
const MAX_VALUES: usize = 1 << 22;
/// Ten times the largest real header.
pub const MAX_BYTES: usize = 128 << 20;
const MAX_AXES: usize = 4;

/// The codes of the value types that are written as well as read.
pub mod code {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub kind: Type,
    /// Outermost axis first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn row_bytes(&self) -> usize {
        self.kind.row_bytes(self.shape.last().copied().unwrap_or(1))
    }

    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }
}

pub struct Header {
    pub metadata: Object,
    /// Each tensor and its offset in the file. All lie within the file, and none overlap.
    pub tensors: BTreeMap<String, (TensorInfo, usize)>,
}

impl Header {
    /// `bytes` are the first [`MAX_BYTES`] of the file's `size`.
    pub fn parse(bytes: &[u8], size: usize, path: &Path) -> Result<Self> {
        let mut cursor = Cursor { rest: bytes, path, values_left: MAX_VALUES };
        cursor.version()?;
        let (tensor_count, key_count) = (cursor.count()?, cursor.count()?);
        let mut metadata = Object::new();
        for _ in 0..key_count {
            let (key, kind) = (cursor.string()?, cursor.u32()?);
            if metadata.insert(key.clone(), cursor.value(kind, 0)?).is_some() {
                return Err(cursor.damaged(format!("the key `{key}` occurs twice")));
            }
        }
        let alignment = match metadata.get("general.alignment") {
            None => DEFAULT_ALIGNMENT,
            Some(value) => (value.as_u64().filter(|n| n.is_power_of_two() && *n < 1 << 32))
                .ok_or_else(|| cursor.damaged(format!("its alignment is {value}")))?
                as usize,
        };
        let mut listed = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>>>()?;
        listed.sort_by_key(|(_, _, offset)| *offset);

        let data = (bytes.len() - cursor.rest.len()).next_multiple_of(alignment);
        let (mut tensors, mut end) = (BTreeMap::new(), data);
        for (name, info, offset) in listed {
            let start = data.saturating_add(offset);
            if start < end || !offset.is_multiple_of(alignment) {
                return Err(cursor.damaged(format!("`{name}` is misplaced, at offset {offset}")));
            }
            end = start.saturating_add(info.bytes());
            if end > size {
                return Err(cursor.damaged(format!("`{name}` runs past the end of the file")));
            }
            if tensors.insert(name.clone(), (info, start)).is_some() {
                return Err(cursor.damaged(format!("the tensor `{name}` occurs twice")));
            }
        }
        Ok(Self { metadata, tensors })
    }
}

struct Cursor<'a> {
    rest: &'a [u8],
    path: &'a Path,
    values_left: usize,
}

impl Cursor<'_> {
    fn damaged(&self, why: impl AsRef<str>) -> Error {
        let problem = format!("is cut off or damaged: {}", why.as_ref());
        Error::file(self.path, problem, "download or copy the file again")
    }

    fn ended(&self) -> Error {
        self.damaged(format!(
            "its header runs past the end of the file, or past {} MiB",
            MAX_BYTES >> 20
        ))
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.rest.split_first_chunk().ok_or_else(|| self.ended())?;
        self.rest = rest;
        Ok(*head)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn usize(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.take()?)).unwrap_or(usize::MAX))
    }

    fn version(&mut self) -> Result<()> {
        if !self.rest.starts_with(MAGIC) {
            let hint = "pass a GGUF file, or the folder that holds config.json";
            return Err(Error::file(self.path, "is not a GGUF file or a folder", hint));
        }
        self.take::<4>()?;
        let what = match self.u32()? {
            2 | 3 => return Ok(()),
            version if version.swap_bytes() < 4 => "big-endian GGUF".into(),
            version => format!("GGUF version {version}"),
        };
        Err(Error::unsupported(what, "use a little-endian file of version 2 or 3"))
    }

    /// The number of items that follow. Each takes at least a byte here, and far more in memory.
    fn count(&mut self) -> Result<usize> {
        let count = self.usize()?;
        if count > self.rest.len() {
            return Err(self.ended());
        }
        self.values_left = (self.values_left.checked_sub(count))
            .ok_or_else(|| self.damaged(format!("its header has over {MAX_VALUES} values")))?;
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.usize()?;
        let (text, rest) = self.rest.split_at_checked(length).ok_or_else(|| self.ended())?;
        self.rest = rest;
        Ok(String::from_utf8_lossy(text).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            code::U32 => self.u32()?.into(),
            code::I32 => i32::from_le_bytes(self.take()?).into(),
            code::F32 => float(f32::from_le_bytes(self.take()?)),
            code::BOOL => (self.take()? != [0]).into(),
            code::STRING => self.string()?.into(),
            code::ARRAY if depth < MAX_AXES => {
                let (kind, count) = (self.u32()?, self.count()?);
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_>>()?
            }
            code::ARRAY => return Err(self.damaged("its arrays nest too deeply")),
            10 => u64::from_le_bytes(self.take()?).into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => float(f64::from_le_bytes(self.take()?)),
            _ => return Err(self.damaged(format!("a value has the unknown type {kind}"))),
        })
    }

    fn tensor(&mut self) -> Result<(String, TensorInfo, usize)> {
        let (name, axes) = (self.string()?, self.u32()? as usize);
        if axes > MAX_AXES {
            return Err(self.damaged(format!("`{name}` has {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| self.usize()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let kind = Type::from_id(self.u32()?, &name)?;
        // No type takes more than four bytes for a weight, so sizes cannot overflow after this.
        let fits =
            shape.iter().try_fold(4usize, |size, &n| size.checked_mul(n)).is_some_and(|n| n > 0);
        if !fits || !shape.last().unwrap_or(&1).is_multiple_of(kind.block_len()) {
            return Err(self.damaged(format!("`{name}` has the shape {shape:?} in {kind}")));
        }
        Ok((name, TensorInfo { kind, shape }, self.usize()?))
    }
}

/// A float by its shortest decimal, so that an f32's 1e-5 equals a config's. JSON would turn NaN
/// into null, which means absent; as text, it is refused where a number is wanted.
pub fn float(x: impl ToString) -> Value {
    let text = x.to_string();
    text.parse::<f64>().ok().filter(|x| x.is_finite()).map_or(text.into(), Value::from)
}
