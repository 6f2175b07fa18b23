//! Bit streams: element `n` lies at bits `n·b … n·b+b−1`, lowest bit first, and may straddle bytes.

/// The bytes that `count` elements take when padded to whole 32-bit words.
pub fn padded_bytes(count: usize, bits: u8) -> usize {
    (count * usize::from(bits)).div_ceil(32) * 4
}

/// Packs `values` into `out`, which must be zeroed.
pub fn pack(values: &[u8], bits: u8, out: &mut [u8]) {
    match bits {
        8 => out[..values.len()].copy_from_slice(values),
        4 if values.len().is_multiple_of(2) => {
            for (byte, [low, high]) in out.iter_mut().zip(values.as_chunks().0) {
                *byte = low | high << 4;
            }
        }
        _ => {
            for (n, &value) in values.iter().enumerate() {
                let at = n * usize::from(bits);
                let [low, high] = (u16::from(value) << (at % 8)).to_le_bytes();
                out[at / 8] |= low;
                if high != 0 {
                    out[at / 8 + 1] |= high;
                }
            }
        }
    }
}

/// Fills `out` from the start of `stream`.
pub fn unpack(stream: &[u8], bits: u8, out: &mut [u8]) {
    match bits {
        8 => out.copy_from_slice(&stream[..out.len()]),
        4 if out.len().is_multiple_of(2) => {
            for (pair, byte) in out.as_chunks_mut().0.iter_mut().zip(stream) {
                *pair = [byte & 15, byte >> 4];
            }
        }
        _ => {
            for (n, value) in out.iter_mut().enumerate() {
                let at = n * usize::from(bits);
                let next = stream.get(at / 8 + 1).copied().unwrap_or(0);
                let window = u16::from_le_bytes([stream[at / 8], next]);
                *value = (window >> (at % 8) & ((1 << bits) - 1)) as u8;
            }
        }
    }
}

/// Packs each row of `values: [rows, cols]` into whole words.
pub fn pack_rows(values: &[u8], cols: usize, bits: u8) -> Vec<u8> {
    let stride = padded_bytes(cols, bits);
    let mut out = vec![0; values.len() / cols * stride];
    for (row, packed) in values.chunks(cols).zip(out.chunks_mut(stride)) {
        pack(row, bits, packed);
    }
    out
}

/// The inverse of [`pack_rows`].
pub fn unpack_rows(stream: &[u8], cols: usize, bits: u8) -> Vec<u8> {
    let stride = padded_bytes(cols, bits);
    let mut out = vec![0; stream.len() / stride * cols];
    for (packed, row) in stream.chunks(stride).zip(out.chunks_mut(cols)) {
        unpack(packed, bits, row);
    }
    out
}

/// Turns `values: [rows, cols]` into `[cols, rows]`.
pub fn transpose<T: Copy + Default>(values: &[T], cols: usize) -> Vec<T> {
    // A band of rows at a time, so that both sides stay in cache.
    const BAND: usize = 64;
    let rows = values.len() / cols;
    let mut out = vec![T::default(); values.len()];
    for first in (0..rows).step_by(BAND) {
        for col in 0..cols {
            for row in first..rows.min(first + BAND) {
                out[col * rows + row] = values[row * cols + col];
            }
        }
    }
    out
}

/// Transposes a matrix of 32-bit words that has `cols` of them in each row.
pub fn transpose_words(bytes: &[u8], cols: usize) -> Vec<u8> {
    transpose(bytes.as_chunks::<4>().0, cols).into_flattened()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_bit_values_straddle_bytes() {
        assert_eq!(pack_rows(&[0b101, 0b010, 0b111, 0b001], 4, 3), [0b1101_0101, 0b0011, 0, 0]);
    }

    #[test]
    fn every_width_and_length_round_trips() {
        let mut rng = fastrand::Rng::with_seed(1);
        for bits in 1..=8 {
            for cols in 1..70 {
                let values: Vec<u8> = (0..3 * cols).map(|_| rng.u8(..) >> (8 - bits)).collect();
                assert_eq!(unpack_rows(&pack_rows(&values, cols, bits), cols, bits), values);
            }
        }
    }
}
