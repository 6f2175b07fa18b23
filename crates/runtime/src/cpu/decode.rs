//! Widens one row of a weight. Everything is inlined, so that the caller's SIMD level applies.

use std::sync::LazyLock;

use bloomery_checkpoint::{Code, FloatType, Quantized, Weight, e4m3_to_f32};

static E4M3: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| e4m3_to_f32(code as u8)));

#[inline(always)]
pub fn row(weight: &Weight, row: usize, out: &mut [f32]) {
    match weight {
        Weight::Dense(dense) if dense.dtype == FloatType::Bf16 => {
            for (x, &[low, high]) in out.iter_mut().zip(dense.row(row).as_chunks().0) {
                *x = f32::from_bits(u32::from(u16::from_le_bytes([low, high])) << 16);
            }
        }
        // A copy, or the `half` crate's own run-time choice of instructions.
        Weight::Dense(dense) => dense.dtype.decode(dense.row(row), out),
        Weight::Quantized(quantized) => {
            codes(quantized.scheme.code, quantized.packed_row(row), out);
            apply_scales(quantized, row, out);
        }
    }
}

/// Widens a small weight whole.
pub fn all(weight: &Weight) -> Vec<f32> {
    let [rows, cols] = weight.shape();
    let mut values = vec![0.0; rows * cols];
    values.chunks_mut(cols).enumerate().for_each(|(index, out)| row(weight, index, out));
    values
}

#[inline(always)]
fn codes(code: Code, packed: &[u8], out: &mut [f32]) {
    match code {
        Code::Fp8 => {
            let table = &*E4M3;
            out.iter_mut().zip(packed).for_each(|(x, &code)| *x = table[usize::from(code)]);
        }
        Code::Fp4 | Code::Iq4 => {
            let table: [f32; 16] = std::array::from_fn(|nibble| code.value(nibble as u8));
            let nibbles = packed.iter().flat_map(|byte| [byte & 15, byte >> 4]);
            out.iter_mut().zip(nibbles).for_each(|(x, nibble)| *x = table[usize::from(nibble)]);
        }
        Code::Int(8) => out.iter_mut().zip(packed).for_each(|(x, &code)| *x = code.into()),
        Code::Int(4) if out.len().is_multiple_of(8) => {
            for (eight, &word) in out.as_chunks_mut::<8>().0.iter_mut().zip(packed.as_chunks().0) {
                let word = i32::from_le_bytes(word);
                *eight = std::array::from_fn(|nibble| (word >> (4 * nibble) & 15) as f32);
            }
        }
        Code::Int(bits) => {
            let (mut bytes, mut held, mut count) = (packed.iter(), 0, 0);
            for x in out {
                if count < bits {
                    held |= u32::from(*bytes.next().expect("a row holds all its codes")) << count;
                    count += 8;
                }
                *x = (held & ((1 << bits) - 1)) as f32;
                held >>= bits;
                count -= bits;
            }
        }
    }
}

/// Subtracts each group's own zero point before scaling, which is exact.
#[inline(always)]
fn apply_scales(weight: &Quantized, row: usize, out: &mut [f32]) {
    let (scales, zeros) = (weight.row_scales(row), weight.row_zeros(row));
    let zero =
        |group: usize| f32::from(zeros.map_or(weight.scheme.code.midpoint(), |zeros| zeros[group]));
    let offsets = weight.row_offsets(row);
    let offset = |group: usize| offsets.map_or(0.0, |offsets| offsets[group]);
    match weight.g_idx() {
        Some(g_idx) => {
            for (x, group) in out.iter_mut().zip(g_idx.iter().map(|&group| group as usize)) {
                *x = (*x - zero(group)) * scales[group] + offset(group);
            }
        }
        None => {
            for (group, values) in out.chunks_mut(weight.group_size()).enumerate() {
                let (zero, scale, offset) = (zero(group), scales[group], offset(group));
                values.iter_mut().for_each(|x| *x = (*x - zero) * scale + offset);
            }
        }
    }
    out.iter_mut()
        .zip(weight.column_scales().unwrap_or_default())
        .for_each(|(x, scale)| *x *= scale);
}
