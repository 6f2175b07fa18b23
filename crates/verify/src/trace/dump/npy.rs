//! One array in NumPy's `.npy` format.

use bloomery_checkpoint::internal::{Dtype, Tensor};
use bytes::Bytes;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
/// A header is a Python literal, whose parser is recursive. That of a plain array has two.
const MAX_BRACKETS: usize = 4;

/// The array, or what is wrong with it. One of strings, records or pickled objects is not read,
/// and comes back empty.
pub fn parse(bytes: Bytes) -> Result<Tensor, String> {
    let cut_off = || "is cut off within its header".to_owned();
    let (start, length) = match bytes.strip_prefix(MAGIC).ok_or("is not a .npy array")? {
        &[1, 0, a, b, ..] => (10, u32::from_le_bytes([a, b, 0, 0])),
        &[2 | 3, 0, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
        [major, minor, _, _, _, _, ..] => {
            return Err(format!("has .npy version {major}.{minor}, and not 1.0, 2.0 or 3.0"));
        }
        _ => return Err(cut_off()),
    };
    if length as usize > MAX_HEADER_BYTES {
        return Err(format!("has a header of {length} bytes, over {MAX_HEADER_BYTES}"));
    }
    let end = start + length as usize;
    let text = bytes.get(start..end).ok_or_else(cut_off)?;
    let unread = Tensor::new(Dtype::U8, &[0], Bytes::new());
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > MAX_BRACKETS {
        return Ok(unread);
    }
    let header = NpyHeader::from_reader(&bytes[..end]).map_err(|_| "has a damaged header")?;
    let DType::Plain(kind) = header.dtype() else { return Ok(unread) };
    let dtype = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Float, 2) => Dtype::F16,
        (TypeChar::Float, 4) => Dtype::F32,
        (TypeChar::Float, 8) => Dtype::F64,
        // This is how NumPy saves the bfloat16 of ml_dtypes.
        (TypeChar::RawData, 2) => Dtype::BF16,
        (TypeChar::Int, 4) => Dtype::I32,
        (TypeChar::Int, 8) => Dtype::I64,
        (TypeChar::Uint, 4) => Dtype::U32,
        (TypeChar::Uint, 8) => Dtype::U64,
        _ => return Ok(unread),
    };
    let (mut data, width) = (bytes.slice(end..), dtype.bitsize() / 8);
    let shape: Vec<_> = header.shape().iter().map(|&len| len as usize).collect();
    if shape.contains(&0) {
        return Ok(unread);
    }
    if shape.iter().try_fold(width, |bytes, &len| bytes.checked_mul(len)) != Some(data.len()) {
        return Err(format!(
            "is cut off or damaged: {} bytes do not fit {dtype} {shape:?}",
            data.len()
        ));
    }
    if kind.endianness() == Endianness::Big {
        data = data.chunks(width).flat_map(|value| value.iter().rev()).copied().collect();
    }
    if header.order() == Order::Fortran {
        data = row_major(&data, &shape, width);
    }
    Ok(Tensor::new(dtype, &shape, data))
}

/// Reorders values whose first axis runs fastest.
fn row_major(data: &[u8], shape: &[usize], width: usize) -> Bytes {
    let axes: Vec<_> = shape.iter().copied().filter(|&len| len > 1).collect();
    let value = |index: usize| {
        let place = |(rest, at), len| (rest / len, at * len + rest % len);
        &data[axes.iter().rev().fold((index, 0), place).1 * width..][..width]
    };
    (0..data.len() / width).flat_map(value).copied().collect()
}
