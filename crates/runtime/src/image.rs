//! The image of a prompt, and the rearrangements of rows that take it to the decoder.

use bloomery_checkpoint::internal::Settings;

use crate::{Error, Matrix, Op, Pass, Result};

/// Normalised tiles: `pixel_values`.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    pub tiles: usize,
    /// A tile's side.
    pub size: usize,
    /// `[tiles, 3, size, size]`.
    pub pixels: Vec<f32>,
}

impl Image {
    /// Fails unless the model takes such tiles, and `prompt` has a token for each of their features.
    pub fn check(&self, settings: &Settings, prompt: &[u32]) -> Result<()> {
        let refuse = |problem: String| Err(Error::Image { problem });
        let Some(vision) = &settings.vision else {
            return refuse("the model has no vision tower that bloomery runs".into());
        };
        if self.size != vision.tiling.size {
            return refuse(format!(
                "its tiles are {} pixels wide, and the model's {}",
                self.size, vision.tiling.size
            ));
        }
        let Some(token) = vision.image_token else {
            return refuse("the model has no tokenizer to give the id of `<IMG_CONTEXT>`".into());
        };
        let (found, needed) = (
            prompt.iter().filter(|&&id| id == token).count(),
            self.tiles * vision.tokens_per_tile(),
        );
        if found != needed {
            return refuse(format!(
                "it needs {needed} image tokens (id {token}) in the first pass, which has {found}"
            ));
        }
        Ok(())
    }

    /// A row `[3, size, size]` for each patch, tile by tile and row by row.
    pub(crate) fn patches(&self, size: usize) -> Matrix {
        let (grid, mut values) = (self.size / size, Vec::new());
        for tile in self.pixels.chunks(3 * self.size * self.size) {
            for (y, x) in (0..grid * grid).map(|patch| (patch / grid * size, patch % grid * size)) {
                for channel in tile.chunks(self.size * self.size) {
                    (y..y + size)
                        .for_each(|line| values.extend(&channel[line * self.size + x..][..size]));
                }
            }
        }
        Matrix::new(3 * size * size, values)
    }
}

/// For an operation that only moves rows: the input and the row that each piece of the output
/// comes from, in order. `rows` is the number of rows of the first input.
pub(crate) fn sources(op: &Op, rows: usize, pass: Pass) -> Vec<(usize, usize)> {
    match *op {
        Op::PixelShuffle { grid, merge, column_major } => {
            let side = grid / merge;
            let source = |piece: usize| {
                let (token, within) = (piece / (merge * merge), piece % (merge * merge));
                let (tile, major, minor) =
                    (token / (side * side), token / side % side, token % side);
                let (y, x) = if column_major { (minor, major) } else { (major, minor) };
                // Each tile's first row is its class token, which is dropped.
                (
                    0,
                    tile * (1 + grid * grid)
                        + 1
                        + (y * merge + within / merge) * grid
                        + x * merge
                        + within % merge,
                )
            };
            (0..rows / (1 + grid * grid) * grid * grid).map(source).collect()
        }
        Op::Splice { token } => {
            let mut features = 0..;
            let source = |(row, &id): (usize, &u32)| match id == token
                && pass.image.is_some()
                && row < pass.prefill
            {
                true => (1, features.next().expect("an endless range")),
                false => (0, row),
            };
            pass.ids.iter().enumerate().map(source).collect()
        }
        _ => unreachable!("{op:?} computes"),
    }
}

/// Carries out [`sources`] on the host.
pub(crate) fn gather(op: &Op, width: usize, inputs: &[&Matrix], pass: Pass) -> Matrix {
    let pieces = sources(op, inputs[0].tokens(), pass)
        .into_iter()
        .map(|(input, row)| inputs[input].row(row));
    Matrix::new(width, pieces.collect::<Vec<_>>().concat())
}

/// What is added to each row of a tile: the class token with its position, then each patch's
/// position, resized to `grid` as torch's bicubic interpolation does it.
pub(crate) fn position_table(class: &[f32], positions: &Matrix, grid: usize) -> Matrix {
    const A: f32 = -0.75;
    let stored = (positions.tokens() - 1).isqrt();
    let taps = |at: usize| {
        let centre = (at as f32 + 0.5) * stored as f32 / grid as f32 - 0.5;
        [-1.0, 0.0, 1.0, 2.0].map(|step| {
            let place = centre.floor() + step;
            let d = (centre - place).abs();
            let weight = if d <= 1.0 {
                ((A + 2.0) * d - (A + 3.0)) * d * d + 1.0
            } else {
                A * (((d - 5.0) * d + 8.0) * d - 4.0)
            };
            ((place.max(0.0) as usize).min(stored - 1), weight)
        })
    };
    let mut table = Matrix::zeros(1 + grid * grid, positions.width());
    for (index, row) in table.rows_mut().enumerate() {
        let mut add = |values: &[f32], weight: f32| {
            row.iter_mut().zip(values).for_each(|(sum, x)| *sum += weight * x)
        };
        let Some(patch) = index.checked_sub(1) else {
            add(class, 1.0);
            add(positions.row(0), 1.0);
            continue;
        };
        for (y, down) in taps(patch / grid) {
            taps(patch % grid)
                .into_iter()
                .for_each(|(x, across)| add(positions.row(1 + y * stored + x), down * across));
        }
    }
    table
}
