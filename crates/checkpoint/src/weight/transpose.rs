//! Exchanges the rows and columns of a dense weight, for checkpoints that store `[in, out]`.

use rayon::prelude::*;

use crate::{Dense, FloatType};

/// The columns that are moved together: one or two cache lines of each source row.
const BAND: usize = 32;

impl Dense {
    /// The same values, bit for bit, with rows and columns exchanged.
    pub fn transposed(&self) -> Self {
        let [rows, columns] = self.shape;
        let data = match self.dtype {
            FloatType::F32 => transpose::<4>(&self.data, self.shape),
            FloatType::F16 | FloatType::Bf16 => transpose::<2>(&self.data, self.shape),
        };
        Self { shape: [columns, rows], dtype: self.dtype, data: data.into() }
    }

    /// The same for each of `count` matrices that follow each other.
    pub fn each_transposed(&self, count: usize) -> Self {
        let [rows, columns] = [self.shape[0] / count, self.shape[1]];
        let size = self.data.len() / count;
        let one = |index: usize| {
            let data = self.data.slice(index * size..(index + 1) * size);
            Self { shape: [rows, columns], dtype: self.dtype, data }.transposed().data
        };
        let data = (0..count).map(one).collect::<Vec<_>>().concat().into();
        Self { shape: [count * columns, rows], dtype: self.dtype, data }
    }
}

/// `data` is `[rows, columns]`, in values of `SIZE` bytes.
fn transpose<const SIZE: usize>(data: &[u8], [rows, columns]: [usize; 2]) -> Vec<u8> {
    let source = data.as_chunks::<SIZE>().0;
    let mut target = vec![[0; SIZE]; source.len()];
    target.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, target)| {
        let width = target.len() / rows;
        for (row, values) in source.chunks(columns).enumerate() {
            for (column, &value) in values[band * BAND..][..width].iter().enumerate() {
                target[column * rows + row] = value;
            }
        }
    });
    target.into_flattened()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Weight;

    #[test]
    fn each_value_moves_to_its_mirrored_place() {
        for (dtype, shape) in
            [(FloatType::F32, [3, 70]), (FloatType::F16, [33, 32]), (FloatType::Bf16, [5, 1])]
        {
            let [rows, columns] = shape;
            let values: Vec<_> = (0..rows * columns).map(|at| at as f32).collect();
            let found = Weight::Dense(Dense::from_f32(dtype, shape, &values).transposed());
            let expected =
                (0..columns).flat_map(|c| (0..rows).map(move |r| (r * columns + c) as f32));
            assert_eq!(found.shape(), [columns, rows]);
            assert_eq!(found.to_f32(), expected.collect::<Vec<_>>());
        }
    }
}
