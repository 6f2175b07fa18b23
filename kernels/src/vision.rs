//! Launches the kernels of cuda/vision.cu.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::program::{Launch, RawView, Source};
use crate::{Array, Program, Result, View};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct LayerNorm {
    x: RawView,
    out: RawView,
    weight: u64,
    bias: u64,
    width: u32,
    eps: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Positions {
    patches: RawView,
    out: RawView,
    table: u64,
    width: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MoveRows {
    inputs: [RawView; 2],
    out: RawView,
    sources: u64,
    rows: [u32; 2],
    pieces: u32,
    width: u32,
}

impl Program {
    pub fn layer_norm(
        &mut self,
        x: &View,
        weight: &Array<f32>,
        bias: Option<&Array<f32>>,
        eps: f32,
        out: &View,
    ) -> Result<()> {
        out.require_like("a norm's output", x)?;
        for Array { len, .. } in bias.into_iter().chain([weight]) {
            require!(*len == x.cols, "a norm's weight or bias of {len} for {} columns", x.cols);
        }
        let mut launch =
            Launch::new(Source::Vision, x.dtype, "layer_norm").grid([x.rows, 1, 1], 32);
        let params = LayerNorm {
            x: launch.view(x),
            out: launch.view(out),
            weight: launch.array(weight),
            bias: launch.array(bias),
            width: x.cols as u32,
            eps,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// Puts a row of zeros before `patches`, and adds `table`, which has the shape of `out`.
    pub fn positions(&mut self, patches: &View, table: &Array<f32>, out: &View) -> Result<()> {
        let (rows, cols) = (patches.rows + 1, patches.cols);
        out.require_shape("a tile with its class token", patches.dtype, rows, cols)?;
        require!(table.len == rows * cols, "{} positions for [{rows}, {cols}]", table.len);
        let mut launch = Launch::per_column(Source::Vision, "positions", out, cols);
        let params = Positions {
            patches: launch.view(patches),
            out: launch.view(out),
            table: launch.array(table),
            width: cols as u64,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// Fills `out`, from left to right and then down, with the rows of `inputs` that `sources` name
    /// as `[input, row]`. A row that does not exist gives NaN.
    pub fn move_rows(
        &mut self,
        inputs: [&View; 2],
        sources: &Array<[u32; 2]>,
        out: &View,
    ) -> Result<()> {
        let (width, dtype) = (inputs[0].cols, inputs[0].dtype);
        let pieces = out.cols.div_ceil(width);
        inputs[1].require_shape("the second source of rows", dtype, inputs[1].rows, width)?;
        out.require_shape("the rows' destination", dtype, out.rows, pieces * width)?;
        let needed = out.rows * pieces;
        require!(needed <= sources.len, "{} sources for {needed} rows", sources.len);
        let mut launch = Launch::per_column(Source::Vision, "move_rows", out, out.cols);
        let params = MoveRows {
            inputs: inputs.map(|input| launch.view(input)),
            out: launch.view(out),
            sources: launch.array(sources),
            rows: inputs.map(|input| input.rows as u32),
            pieces: pieces as u32,
            width: width as u32,
        };
        launch.finish(params, self);
        Ok(())
    }
}
