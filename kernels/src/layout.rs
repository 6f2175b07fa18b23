//! How a weight matrix of any file format maps onto the few device layouts.
//!
//! cuda/matrix.cuh draws those layouts. Their groups are all the same power of two wide, 16 or
//! more. A wider group becomes several, with its scale repeated. Scattered or oddly sized groups
//! are sorted and padded through a column map, by which activations are gathered at run time.

use crate::error::require;
use crate::input::Preparation;
use crate::memory::require_extents;
use crate::{DType, Quantizer, Result};

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const FRAGMENT_COLUMNS: usize = 16;
pub(crate) const STEP_COLUMNS: usize = 64;

/// What a quantized matrix stores for each weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codes {
    /// Unsigned integers of 1 to 8 bits: `(code - zero) * scale`.
    Int { bits: u32 },
    /// Unsigned integers of 1 to 8 bits: `code * scale + offset`.
    Affine { bits: u32 },
    /// Indices of four bits: `table[code] * scale`.
    Table([i8; 16]),
    /// E4M3: `code * scale`.
    Fp8,
    /// E2M1 with E4M3 scales: `code * scale * global_scale`.
    Nvfp4,
}

/// Which columns of a row share a scale.
#[derive(Clone, Copy, Debug)]
pub enum Groups<'a> {
    /// Runs of this many. The last may be shorter.
    Size(usize),
    /// Each column's group, as in `g_idx`.
    Index(&'a [u32]),
}

/// `Encoding` in cuda/matrix.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    F32,
    F16,
    BF16,
    Int4,
    Int8,
    Fp8,
    Nvfp4,
    Table4,
    Affine4,
    Affine8,
}

impl Encoding {
    pub fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::Int8 | Self::Fp8 | Self::Affine8 => 8,
            Self::Int4 | Self::Nvfp4 | Self::Table4 | Self::Affine4 => 4,
        }
    }

    pub fn dense(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub fn has_scales(self) -> bool {
        self.dense().is_none() && self != Self::Nvfp4
    }

    /// The size of what a group has besides an f32 scale: a zero point, an E4M3 scale or an offset.
    pub fn extra_bytes(self) -> usize {
        match self {
            Self::Int4 | Self::Int8 | Self::Nvfp4 => 1,
            Self::Affine4 | Self::Affine8 => 4,
            _ => 0,
        }
    }
}

/// The device layout of a matrix `[rows, cols]`. It is known before any weight is read.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) encoding: Encoding,
    pub(crate) table: [i8; 16],
    /// A tile holds eight rows of the first half and the matching eight of the second.
    pub(crate) paired: bool,
    /// The source of each device column, or -1 for padding. `None` where columns keep their place.
    pub(crate) sources: Option<Vec<i32>>,
    /// Columns to a device group.
    pub(crate) group_size: usize,
    /// The source group of each device group.
    pub(crate) groups: Vec<usize>,
    pub(crate) column_scales: Option<Vec<f32>>,
    pub(crate) quantizer: Option<Quantizer>,
}

impl Layout {
    /// Floats, which are rounded to `dtype` if they are wider.
    pub fn dense(rows: usize, cols: usize, dtype: DType) -> Result<Self> {
        require_extents("a matrix", rows, cols)?;
        let encoding = match dtype {
            DType::F32 => Encoding::F32,
            DType::F16 => Encoding::F16,
            DType::BF16 => Encoding::BF16,
        };
        Ok(Self {
            rows,
            cols,
            encoding,
            table: [0; 16],
            paired: false,
            sources: None,
            group_size: STEP_COLUMNS,
            groups: Vec::new(),
            column_scales: None,
            quantizer: None,
        })
    }

    pub fn quantized(rows: usize, cols: usize, codes: Codes, groups: Groups) -> Result<Self> {
        let mut layout = Self::dense(rows, cols, DType::F32)?;
        if let Codes::Int { bits } | Codes::Affine { bits } = codes {
            require!((1..=8).contains(&bits), "codes of {bits} bits are not supported");
        }
        layout.encoding = match codes {
            Codes::Int { bits: ..=4 } => Encoding::Int4,
            Codes::Int { .. } => Encoding::Int8,
            Codes::Affine { bits: ..=4 } => Encoding::Affine4,
            Codes::Affine { .. } => Encoding::Affine8,
            Codes::Fp8 => Encoding::Fp8,
            Codes::Nvfp4 => Encoding::Nvfp4,
            Codes::Table(table) => {
                layout.table = table;
                Encoding::Table4
            }
        };
        let group_of: Vec<usize> = match groups {
            Groups::Size(size) => {
                require!(size > 0, "a group cannot be empty");
                (0..cols).map(|column| column / size).collect()
            }
            Groups::Index(index) => {
                require!(index.len() == cols, "{} group indices for {cols} columns", index.len());
                index.iter().map(|&group| group as usize).collect()
            }
        };
        layout.place_groups(&group_of);
        require_extents("a padded matrix", rows, layout.device_cols())?;
        Ok(layout)
    }

    fn place_groups(&mut self, group_of: &[usize]) {
        let mut order: Vec<usize> = (0..self.cols).collect();
        order.sort_by_key(|&column| group_of[column]);
        let runs: Vec<&[usize]> = order.chunk_by(|&a, &b| group_of[a] == group_of[b]).collect();

        // The largest power of two that divides every padded group but the last.
        let padded = |run: &[usize]| run.len().next_multiple_of(FRAGMENT_COLUMNS);
        let shift = runs[..runs.len() - 1].iter().map(|run| padded(run).trailing_zeros()).min();
        self.group_size = shift.map_or(self.cols.next_power_of_two().max(STEP_COLUMNS), |s| 1 << s);

        let mut sources = Vec::new();
        for run in runs {
            sources.resize(sources.len().next_multiple_of(FRAGMENT_COLUMNS), -1);
            sources.extend(run.iter().map(|&column| column as i32));
            self.groups.resize(sources.len().div_ceil(self.group_size), group_of[run[0]]);
        }
        // Padding at the end meets zero activations, so any group will do for it.
        let count = sources.len().next_multiple_of(STEP_COLUMNS).div_ceil(self.group_size);
        self.groups.resize(count, self.groups[self.groups.len() - 1]);
        self.sources = (!sources.iter().copied().eq(0..self.cols as i32)).then_some(sources);
    }

    /// Lays out a stacked gate and up projection for [`Combine::GatedHalves`](crate::Combine).
    pub fn paired(self) -> Result<Self> {
        require!(self.rows.is_multiple_of(2), "{} rows are not two halves", self.rows);
        Ok(Self { paired: true, ..self })
    }

    /// Multiplies each column by a factor. A product applies them to its input.
    pub fn with_column_scales(self, scales: &[f32]) -> Result<Self> {
        require!(scales.len() == self.cols, "{} scales for {} columns", scales.len(), self.cols);
        Ok(Self { column_scales: Some(scales.to_vec()), ..self })
    }

    /// Makes a product pass its input through `quantizer`, before any column scales.
    pub fn with_quantizer(self, quantizer: Quantizer) -> Result<Self> {
        quantizer.check()?;
        Ok(Self { quantizer: Some(quantizer), ..self })
    }

    /// The device memory that the matrix takes.
    pub fn bytes(&self) -> usize {
        let per_group = 4 * usize::from(self.encoding.has_scales()) + self.encoding.extra_bytes();
        let per_row =
            self.groups.len() * per_group + 4 * usize::from(self.encoding == Encoding::Nvfp4);
        let by_column = self.sources.as_ref().map_or(0, Vec::len)
            + self.column_scales.as_ref().map_or(0, Vec::len);
        self.tiles() * (4 * self.tile_words() + TILE_ROWS * per_row) + 4 * by_column
    }

    /// The width of the scratch view that a product needs, if it prepares its input.
    pub fn scratch_cols(&self) -> Option<usize> {
        Some(Preparation::of([self]).scratch_cols()).filter(|&cols| cols > 0)
    }

    pub(crate) fn device_cols(&self) -> usize {
        self.sources.as_ref().map_or(self.cols, Vec::len)
    }

    /// Whether a step holds several groups of a row.
    pub(crate) fn is_fine(&self) -> bool {
        self.group_size < STEP_COLUMNS
    }

    pub(crate) fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub(crate) fn steps(&self) -> usize {
        self.device_cols().div_ceil(STEP_COLUMNS)
    }

    /// The 32-bit words of one tile's codes.
    pub(crate) fn tile_words(&self) -> usize {
        self.steps() * TILE_ROWS * STEP_COLUMNS * self.encoding.bits() / 32
    }

    /// The matrix row at `row` of a tile, unless that is padding.
    pub(crate) fn source_row(&self, tile: usize, row: usize) -> Option<usize> {
        if !self.paired {
            return Some(tile * TILE_ROWS + row).filter(|&row| row < self.rows);
        }
        let (half, output) = (self.rows / 2, tile * 8 + row % 8);
        (output < half).then_some(row / 8 * half + output)
    }
}
