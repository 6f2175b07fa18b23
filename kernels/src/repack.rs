//! Packs rows of weights into the tiles that cuda/matrix.cuh draws, and uploads them.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use crate::error::require;
use crate::layout::{Encoding, FRAGMENT_COLUMNS, STEP_COLUMNS, TILE_ROWS};
use crate::memory::Buffer;
use crate::program::Launch;
use crate::{Array, DType, Gpu, Layout, Result};

/// How much is packed between uploads. It bounds the host memory in use.
const BATCH_BYTES: usize = 32 << 20;

/// The largest zero point that the 4-bit kernels subtract exactly in bf16.
const MAX_INT4_ZERO: u8 = 127;

/// `TABLE_ZERO` in cuda/matrix.cuh.
const TABLE_ZERO: u8 = 128;

/// One row of a matrix, for the caller to fill. Fields that the layout does not use are empty.
#[derive(Default)]
pub struct Row {
    /// Dense weights, one to a column.
    pub values: Vec<f32>,
    /// Quantized weights, one to a column.
    pub codes: Vec<u8>,
    /// One to a group, for all codes but NVFP4's.
    pub scales: Vec<f32>,
    /// One to a group, for [`Codes::Int`](crate::Codes).
    pub zeros: Vec<u8>,
    /// One to a group, for [`Codes::Affine`](crate::Codes).
    pub offsets: Vec<f32>,
    /// One to a group, for NVFP4.
    pub e4m3_scales: Vec<u8>,
    /// For NVFP4. It goes by row, because stacked matrices each have their own.
    pub global_scale: f32,
}

/// A weight matrix on the device.
pub struct Matrix {
    pub(crate) layout: Layout,
    codes: Array<u32>,
    scales: Option<Array<f32>>,
    extras: Option<Array<u8>>,
    global_scales: Option<Array<f32>>,
    pub(crate) sources: Option<Array<i32>>,
    pub(crate) column_scales: Option<Array<f32>>,
}

/// `Matrix` in cuda/matrix.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct RawMatrix {
    codes: u64,
    scales: u64,
    extras: u64,
    global_scales: u64,
    encoding: u32,
    tiles: u32,
    steps: u32,
    columns: u32,
    groups: u32,
    group_shift: u32,
    table: [u8; 16],
}

impl Matrix {
    /// Uploads the matrix whose rows `read_row` gives. It is called from several threads.
    pub fn upload(
        gpu: &Gpu,
        layout: Layout,
        read_row: impl Fn(usize, &mut Row) + Sync,
    ) -> Result<Self> {
        let (tiles, tile_words) = (layout.tiles(), layout.tile_words());
        let codes = Array::new(gpu, tiles * tile_words)?;
        let mut all = TileGroups::default();

        let batch = (BATCH_BYTES / (4 * tile_words)).clamp(1, tiles);
        let mut words = vec![0u32; batch * tile_words];
        for first in (0..tiles).step_by(batch) {
            let words = &mut words[..batch.min(tiles - first) * tile_words];
            let groups: Vec<TileGroups> = words
                .par_chunks_mut(tile_words)
                .enumerate()
                .map_init(
                    || Packer::new(&layout),
                    |packer, (index, words)| packer.pack_tile(first + index, words, &read_row),
                )
                .collect::<Result<_>>()?;
            codes.write(first * tile_words, words)?;
            for tile in groups {
                all.scales.extend(tile.scales);
                all.extras.extend(tile.extras);
                all.global_scales.extend(tile.global_scales);
            }
        }
        Ok(Self {
            codes,
            scales: upload_any(gpu, &all.scales)?,
            extras: upload_any(gpu, &all.extras)?,
            global_scales: upload_any(gpu, &all.global_scales)?,
            sources: upload_any(gpu, layout.sources.as_deref().unwrap_or_default())?,
            column_scales: upload_any(gpu, layout.column_scales.as_deref().unwrap_or_default())?,
            layout,
        })
    }

    /// Makes `launch` keep the memory that [`Matrix::raw`] and [`Matrix::input`] point to.
    pub(crate) fn lend(&self, launch: &mut Launch) {
        let floats = [&self.scales, &self.global_scales, &self.column_scales].map(buffer);
        let others = [Some(&self.codes.buffer), buffer(&self.extras), buffer(&self.sources)];
        launch.buffers.extend(floats.into_iter().chain(others).flatten().cloned());
    }

    pub(crate) fn raw(&self) -> RawMatrix {
        let layout = &self.layout;
        RawMatrix {
            codes: self.codes.buffer.address(),
            scales: address(&self.scales),
            extras: address(&self.extras),
            global_scales: address(&self.global_scales),
            encoding: layout.encoding as u32,
            tiles: layout.tiles() as u32,
            steps: layout.steps() as u32,
            columns: layout.device_cols() as u32,
            groups: layout.groups.len() as u32,
            group_shift: (layout.group_size / FRAGMENT_COLUMNS).trailing_zeros(),
            table: layout.table.map(|value| TABLE_ZERO.wrapping_add_signed(value)),
        }
    }
}

pub(crate) fn upload_any<T: Pod>(gpu: &Gpu, values: &[T]) -> Result<Option<Array<T>>> {
    (!values.is_empty()).then(|| Array::upload(gpu, values)).transpose()
}

fn buffer<T>(array: &Option<Array<T>>) -> Option<&Buffer> {
    array.as_ref().map(|array| &array.buffer)
}

pub(crate) fn address<T>(array: &Option<Array<T>>) -> u64 {
    buffer(array).map_or(0, Buffer::address)
}

/// What a tile has besides its codes. A part that the encoding lacks is empty.
#[derive(Default)]
struct TileGroups {
    scales: Vec<f32>,
    extras: Vec<u8>,
    global_scales: Vec<f32>,
}

/// One thread's buffers.
struct Packer<'a> {
    layout: &'a Layout,
    row: Row,
    /// The row's codes in device order, padded to whole steps. Unused for f32.
    codes: Vec<u16>,
}

impl<'a> Packer<'a> {
    fn new(layout: &'a Layout) -> Self {
        let (cols, encoding) = (layout.cols, layout.encoding);
        let groups = layout.groups.iter().max().map_or(0, |last| last + 1);
        let mut row = Row::default();
        match encoding {
            Encoding::F32 | Encoding::F16 | Encoding::BF16 => row.values.resize(cols, 0.0),
            Encoding::Int4 | Encoding::Int8 => row.zeros.resize(groups, 0),
            Encoding::Nvfp4 => row.e4m3_scales.resize(groups, 0),
            Encoding::Affine4 | Encoding::Affine8 => row.offsets.resize(groups, 0.0),
            Encoding::Fp8 | Encoding::Table4 => {}
        }
        if encoding.dense().is_none() {
            row.codes.resize(cols, 0);
        }
        if encoding.has_scales() {
            row.scales.resize(groups, 0.0);
        }
        Self { layout, row, codes: vec![0; layout.steps() * STEP_COLUMNS] }
    }

    fn pack_tile(
        &mut self,
        tile: usize,
        words: &mut [u32],
        read_row: impl Fn(usize, &mut Row),
    ) -> Result<TileGroups> {
        let (count, encoding) = (TILE_ROWS * self.layout.groups.len(), self.layout.encoding);
        let mut groups = TileGroups {
            scales: vec![0.0; if encoding.has_scales() { count } else { 0 }],
            extras: vec![0; count * encoding.extra_bytes()],
            global_scales: vec![0.0; if encoding == Encoding::Nvfp4 { TILE_ROWS } else { 0 }],
        };
        words.fill(0);
        for row in 0..TILE_ROWS {
            let Some(source) = self.layout.source_row(tile, row) else { continue };
            read_row(source, &mut self.row);
            match self.layout.encoding.dense() {
                Some(DType::F32) => place_f32(&self.row.values, row, words),
                Some(dtype) => {
                    dtype.narrow(&self.row.values, &mut self.codes[..self.layout.cols]);
                    place::<16>(&self.codes, row, words);
                }
                None => {
                    self.order_codes();
                    self.place_groups(source, row, &mut groups)?;
                    match self.layout.encoding.bits() {
                        4 => place::<4>(&self.codes, row, words),
                        _ => place::<8>(&self.codes, row, words),
                    }
                }
            }
        }
        Ok(groups)
    }

    fn order_codes(&mut self) {
        let from = &self.row.codes;
        match &self.layout.sources {
            None => self.codes.iter_mut().zip(from).for_each(|(to, &code)| *to = code.into()),
            Some(sources) => {
                for (to, &source) in self.codes.iter_mut().zip(sources) {
                    *to = usize::try_from(source).map_or(0, |source| from[source].into());
                }
            }
        }
    }

    fn place_groups(&self, source: usize, row: usize, tile: &mut TileGroups) -> Result<()> {
        let (layout, from) = (self.layout, &self.row);
        if layout.encoding.bits() == 4 {
            let used_bits = from.codes.iter().fold(0, |bits, code| bits | code);
            require!(used_bits < 16, "row {source} has a code of more than 4 bits");
            let fits = from.zeros.iter().all(|&zero| zero <= MAX_INT4_ZERO);
            require!(fits, "row {source} has a 4-bit zero point above {MAX_INT4_ZERO}");
            let finite = !from.e4m3_scales.iter().any(|&scale| is_e4m3_nan(scale.into()));
            require!(finite, "row {source} has a scale that is NaN");
        }
        if layout.encoding == Encoding::Nvfp4 {
            tile.global_scales[row] = from.global_scale;
        }
        let device_groups = layout.groups.iter().zip(self.codes.chunks(layout.group_size));
        for (index, (&group, codes)) in device_groups.enumerate() {
            let at = index * TILE_ROWS + row % 8 * 2 + row / 8;
            if layout.encoding.has_scales() {
                tile.scales[at] = from.scales[group];
            }
            match layout.encoding {
                Encoding::Int4 | Encoding::Int8 => tile.extras[at] = from.zeros[group],
                Encoding::Nvfp4 => tile.extras[at] = from.e4m3_scales[group],
                Encoding::Affine4 | Encoding::Affine8 => {
                    tile.extras.as_chunks_mut().0[at] = from.offsets[group].to_le_bytes();
                }
                // The kernels would read a NaN code as 480, so its scale carries the NaN.
                Encoding::Fp8 if codes.iter().any(|&code| is_e4m3_nan(code)) => {
                    tile.scales[at] = f32::NAN;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_e4m3_nan(code: u16) -> bool {
    code & 0x7f == 0x7f
}

/// The lane that holds columns `column` and `column + 1` of a step, and which of its pairs they are.
fn lane_and_pair(row: usize, column: usize) -> (usize, usize) {
    (row % 8 * 4 + column % 8 / 2, column / 8 * 2 + row / 8)
}

/// Where a lane's `word`th word lies in a step.
fn word_at(lane: usize, word: usize) -> usize {
    (word / 4 * 32 + lane) * 4 + word % 4
}

fn place<const BITS: usize>(codes: &[u16], row: usize, tile: &mut [u32]) {
    let steps = tile.chunks_exact_mut(TILE_ROWS * STEP_COLUMNS * BITS / 32);
    for (step, codes) in steps.zip(codes.as_chunks::<STEP_COLUMNS>().0) {
        for column in (0..STEP_COLUMNS).step_by(2) {
            let (lane, pair) = lane_and_pair(row, column);
            let both = u32::from(codes[column]) | u32::from(codes[column + 1]) << 16;
            step[word_at(lane, pair * BITS / 16)] |= both << (pair * BITS % 16);
        }
    }
}

fn place_f32(values: &[f32], row: usize, tile: &mut [u32]) {
    let steps = tile.chunks_exact_mut(TILE_ROWS * STEP_COLUMNS);
    for (step, values) in steps.zip(values.chunks(STEP_COLUMNS)) {
        for (column, value) in values.iter().enumerate() {
            let (lane, pair) = lane_and_pair(row, column);
            step[word_at(lane, 2 * pair + column % 2)] = value.to_bits();
        }
    }
}
