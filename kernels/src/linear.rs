//! Launches matrix products: cuda/gemv.cu for one token, cuda/gemm.cu for more, and
//! cuda/plain.cu for f32.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::layout::{Encoding, STEP_COLUMNS, TILE_ROWS};
use crate::program::{Launch, RawView, Source};
use crate::repack::RawMatrix;
use crate::{Activation, Array, DType, Error, Layout, Matrix, Program, Result, View};

/// The plain kernel has tokens on a grid axis of at most 65535 blocks.
const MAX_TOKENS: usize = 8 * 65535;

/// What a product does with its f32 sums before it rounds them.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// One value to a matrix row, added first.
    pub bias: Option<&'a Array<f32>>,
    pub combine: Combine<'a>,
}

#[derive(Clone, Copy, Default)]
pub enum Combine<'a> {
    #[default]
    Nothing,
    /// `act(first half) * second half`. The matrix must be [paired](Layout::paired).
    GatedHalves(Activation),
    /// `act(view) * product`.
    GatedBy(Activation, &'a View),
    /// `view + product`.
    Residual(&'a View),
}

/// `Linear` in cuda/linear.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    w: RawMatrix,
    x: RawView,
    other: RawView,
    out: RawView,
    bias: u64,
    tokens: u32,
    inputs: u32,
    outputs: u32,
    combine: u32,
    activation: u32,
    unused: u32,
}

impl Program {
    /// `out = epilogue(x wᵀ)` for `x: [tokens, cols]`.
    ///
    /// A layout with [`scratch_cols`](Layout::scratch_cols) needs a `scratch` of at least that
    /// width and as many rows as `x`.
    pub fn linear(
        &mut self,
        x: &View,
        w: &Matrix,
        epilogue: Epilogue,
        scratch: Option<&View>,
        out: &View,
    ) -> Result<()> {
        let (layout, dtype, tokens) = (&w.layout, x.dtype, x.rows);
        let (combine, activation, other) = match epilogue.combine {
            Combine::Nothing => (0, 0, None),
            Combine::GatedHalves(activation) => (1, activation as u32, None),
            Combine::GatedBy(activation, gate) => (2, activation as u32, Some(gate)),
            Combine::Residual(residual) => (3, 0, Some(residual)),
        };
        let halves = matches!(epilogue.combine, Combine::GatedHalves(_));
        require!(halves == layout.paired, "paired matrices and gated halves go only together");
        require!(tokens <= MAX_TOKENS, "{tokens} tokens are more than a product takes at once");
        let outputs = if halves { layout.rows / 2 } else { layout.rows };
        x.require_shape("a product's input", dtype, tokens, layout.cols)?;
        out.require_shape("a product's output", dtype, tokens, outputs)?;
        other.map_or(Ok(()), |other| other.require_like("an epilogue's operand", out))?;
        if let Some(bias) = epilogue.bias {
            require!(bias.len == layout.rows, "a bias of {} for {} rows", bias.len, layout.rows);
        }

        let mut launch = choose_kernel(layout, dtype, tokens)?;
        let gathered = match (&w.sources, scratch) {
            (None, _) => None,
            (Some(map), Some(scratch)) => Some(scratch.rows(0..tokens)?.columns(0..map.len)?),
            (Some(_), None) => return Err(Error::Invalid("this matrix needs scratch".into())),
        };
        let input = gathered.as_ref().unwrap_or(x);
        if dtype != DType::F32 {
            input.require_aligned("a product's input", 16)?;
        }
        if let Some(map) = &w.sources {
            self.gather(x, map, input)?;
        }
        let params = Params {
            w: w.raw(&mut launch),
            x: launch.view(input),
            other: launch.view(other),
            out: launch.view(out),
            bias: launch.array(epilogue.bias),
            tokens: tokens as u32,
            inputs: input.cols as u32,
            outputs: outputs as u32,
            combine,
            activation,
            unused: 0,
        };
        launch.finish(params, self);
        Ok(())
    }
}

/// The block shapes and shared memory here follow the constants at the top of each source.
fn choose_kernel(layout: &Layout, dtype: DType, tokens: usize) -> Result<Launch> {
    let tiles = layout.tiles();
    if dtype == DType::F32 {
        let launch = Launch::new(Source::Plain, dtype, "plain_linear");
        return Ok(launch.grid([tiles, tokens.div_ceil(8), 1], 128).shared(8 * TILE_ROWS * 4));
    }
    let fine = layout.group_size < STEP_COLUMNS || layout.encoding == Encoding::Nvfp4;
    let format = match (layout.encoding, fine) {
        (Encoding::Int4, false) => "int4",
        (Encoding::Int4, true) => "int4_fine",
        (Encoding::Int8, false) => "int8",
        (Encoding::Int8, true) => "int8_fine",
        (Encoding::Fp8, false) => "fp8",
        (Encoding::Fp8, true) => "fp8_fine",
        (Encoding::Nvfp4, _) => "nvfp4",
        (dense, _) => {
            require!(dense.dense() == Some(dtype), "{dense:?} weights with {dtype:?} activations");
            "dense"
        }
    };
    // One step of a tile, with its scales and zero points, and one step of a token.
    let spans = if fine { 4 } else { 1 };
    let packed = TILE_ROWS * (STEP_COLUMNS * layout.encoding.bits() / 8 + 5 * spans);
    let token = STEP_COLUMNS * dtype.size();
    if tokens == 1 {
        let stages = if layout.encoding.bits() == 4 { 8 } else { 4 };
        let per_warp = stages * (packed + token) + TILE_ROWS * 4;
        let launch = Launch::new(Source::Gemv, dtype, format!("gemv_{format}"));
        return Ok(launch.grid([tiles, 1, 1], 256).shared(8 * per_warp));
    }
    let stage = 8 * packed + 128 * token;
    let sums = 128 * (128 + 4) * 4;
    let launch = Launch::new(Source::Gemm, dtype, format!("gemm_{format}"));
    Ok(launch.grid([tokens.div_ceil(128), tiles.div_ceil(8), 1], 256).shared(sums.max(3 * stage)))
}
