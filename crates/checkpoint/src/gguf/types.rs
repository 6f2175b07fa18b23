//! ggml's tensor types.

use std::fmt;

use crate::{Error, FloatType, Result};

/// The types that bloomery reads, with ggml's names and numbers.
#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
}

use Type::*;

/// Each type, the weights and the bytes in its block, and the `general.file_type` that it makes.
const TYPES: [(Type, usize, usize, u32); 16] = [
    (F32, 1, 4, 0),
    (F16, 1, 2, 1),
    (BF16, 1, 2, 32),
    (Q4_0, 32, 18, 2),
    (Q4_1, 32, 20, 3),
    (Q5_0, 32, 22, 8),
    (Q5_1, 32, 24, 9),
    (Q8_0, 32, 34, 7),
    (Q2_K, 256, 84, 10),
    (Q3_K, 256, 110, 12),
    (Q4_K, 256, 144, 15),
    (Q5_K, 256, 176, 17),
    (Q6_K, 256, 210, 18),
    (IQ4_NL, 32, 18, 25),
    (IQ4_XS, 256, 136, 30),
    (MXFP4, 32, 17, 38),
];

const UNREAD: [(u32, &str); 18] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

impl Type {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().map(|row| row.0)
    }

    /// The type with ggml's number `id`. `tensor` is named if there is none.
    pub fn from_id(id: u32, tensor: &str) -> Result<Self> {
        Self::all().find(|kind| kind.id() == id).ok_or_else(|| {
            let name =
                UNREAD.iter().find(|row| row.0 == id).map_or(id.to_string(), |row| row.1.into());
            let hint =
                format!("choose a file of {}", TYPES.map(|row| row.0.to_string()).join(", "));
            Error::unsupported(format!("the GGUF type {name}, of `{tensor}`,"), hint)
        })
    }

    pub(super) fn id(self) -> u32 {
        self as u32
    }

    fn row(self) -> (Self, usize, usize, u32) {
        *TYPES.iter().find(|row| row.0 == self).expect("every type is listed")
    }

    /// The weights in one block. A row is whole blocks.
    pub fn block_len(self) -> usize {
        self.row().1
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_len() * self.row().2
    }

    /// The `general.file_type` of a model that is mostly of this type.
    pub fn file_type(self) -> u32 {
        self.row().3
    }

    pub(super) fn has_offset(self) -> bool {
        matches!(self, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K)
    }

    pub fn float_type(self) -> Option<FloatType> {
        [FloatType::F32, FloatType::F16, FloatType::Bf16].into_iter().find(|&t| self == t.into())
    }
}

impl From<FloatType> for Type {
    fn from(dtype: FloatType) -> Self {
        match dtype {
            FloatType::F32 => F32,
            FloatType::F16 => F16,
            FloatType::Bf16 => BF16,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
