//! Cuts a picture into normalised tiles, as InternVL's own code does with Pillow.

use bloomery_checkpoint::internal::Tiling;

use crate::Image;

/// Pillow resamples in fixed point with this many fraction bits. Doing the same gives its pixels
/// exactly, where another library's bicubic filter is a few levels off at every edge.
const FRACTION_BITS: u32 = 22;

impl Image {
    /// Tiles `rgb`, which is `[height, width, 3]`.
    ///
    /// # Panics
    /// If `rgb` is empty or not of that size.
    pub fn from_rgb(rgb: &[u8], width: usize, height: usize, tiling: &Tiling) -> Self {
        assert!(!rgb.is_empty() && rgb.len() == width * height * 3);
        let (size, grid) = (tiling.size, choose_grid(width, height, tiling));
        let thumbnail = (tiling.thumbnail && grid != (1, 1)).then_some((1, 1));
        let mut pixels = Vec::new();
        for (columns, rows) in [grid].into_iter().chain(thumbnail) {
            let canvas = resample(
                &resample(rgb, width, columns * size, 3),
                height,
                rows * size,
                columns * size * 3,
            );
            for (tile, channel) in
                (0..columns * rows).flat_map(|tile| (0..3).map(move |channel| (tile, channel)))
            {
                pixels.extend((0..size * size).map(|at| {
                    let (y, x) =
                        (tile / columns * size + at / size, tile % columns * size + at % size);
                    let level = f32::from(canvas[(y * columns * size + x) * 3 + channel]) / 255.0;
                    (level - tiling.mean[channel]) / tiling.std[channel]
                }));
            }
        }
        Self { tiles: pixels.len() / (3 * size * size), size, pixels }
    }
}

/// The columns and rows whose ratio is nearest the picture's. Among equals a larger grid wins,
/// while the picture has at least half its pixels.
fn choose_grid(width: usize, height: usize, tiling: &Tiling) -> (usize, usize) {
    let (mut best, mut least) = ((1, 1), f64::INFINITY);
    for tiles in tiling.min_tiles..=tiling.max_tiles {
        for columns in (1..=tiles).filter(|columns| tiles % columns == 0) {
            let gap =
                (width as f64 / height as f64 - columns as f64 / (tiles / columns) as f64).abs();
            if gap < least
                || (gap == least && 2 * width * height > tiles * tiling.size * tiling.size)
            {
                (best, least) = ((columns, tiles / columns), gap);
            }
        }
    }
    best
}

/// Resizes the middle axis of `values: [.., from, inner]` to `to`, with a Catmull-Rom filter that
/// widens when shrinking.
fn resample(values: &[u8], from: usize, to: usize, inner: usize) -> Vec<u8> {
    let step = from as f64 / to as f64;
    let reach = step.max(1.0);
    let taps = |at: usize| {
        let centre = (at as f64 + 0.5) * step;
        let (first, end) = (
            (centre - 2.0 * reach + 0.5) as usize,
            ((centre + 2.0 * reach + 0.5) as usize).min(from),
        );
        let weight = |source: usize| match ((source as f64 - centre + 0.5) / reach).abs() {
            d @ ..1.0 => (1.5 * d - 2.5) * d * d + 1.0,
            d @ ..2.0 => -0.5 * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        };
        let total: f64 = (first..end).map(weight).sum();
        (first..end)
            .map(|source| {
                (source, (weight(source) / total * f64::from(1 << FRACTION_BITS)).round() as i64)
            })
            .collect()
    };
    let taps: Vec<Vec<_>> = (0..to).map(taps).collect();
    let mut out = Vec::new();
    for (line, taps) in
        values.chunks(from * inner).flat_map(|line| taps.iter().map(move |taps| (line, taps)))
    {
        out.extend((0..inner).map(|at| {
            let sum: i64 = taps
                .iter()
                .map(|&(source, weight)| weight * i64::from(line[source * inner + at]))
                .sum();
            ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).clamp(0, 255) as u8
        }));
    }
    out
}
