//! Launches cuda/input.cu, which quantizes, scales and reorders the input of a product.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::linear::Operand;
use crate::memory::carved_cols;
use crate::program::{Launch, RawView, Source};
use crate::repack::address;
use crate::{Error, Layout, Matrix, Program, Result, View};

/// Simulates activation quantization: each value becomes what its code would decode to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantizer {
    pub codes: InputCodes,
    /// The inputs of one token that share a scale.
    pub group: usize,
    pub scale: InputScale,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputCodes {
    /// Signed, of 2 to 8 bits.
    Int {
        bits: u32,
    },
    E4m3,
    E2m1,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    Static {
        scale: f32,
        zero: f32,
    },
    /// The group's largest magnitude over half the range of the codes.
    Symmetric,
    /// The group's range, with zero in it, over that of the codes. It has a zero point.
    Asymmetric,
    /// The symmetric scale, rounded to an E4M3 number times this unit.
    E4m3Times(f32),
    /// A quarter of the largest magnitude's power of two, which rounds up from 1.75 times.
    PowerOfTwo,
}

impl Quantizer {
    pub(crate) fn check(&self) -> Result<()> {
        require!(self.group > 0, "a group of inputs cannot be empty");
        if let InputCodes::Int { bits } = self.codes {
            require!((2..=8).contains(&bits), "inputs of {bits} bits are not supported");
        }
        Ok(())
    }
}

/// `Input` in cuda/input.cu.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct RawInput {
    sources: u64,
    column_scales: u64,
    columns: u32,
    code: u32,
    scaling: u32,
    group: u32,
    range: [f32; 2],
    calibration: [f32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Prepare {
    x: RawView,
    out: RawView,
    input: RawInput,
    origins: u64,
    experts: u64,
    width: u32,
    by_token: u32,
}

impl Matrix {
    pub(crate) fn input(&self) -> RawInput {
        let (cols, quantizer) = (self.layout.cols, self.layout.quantizer);
        let (code, range) = match quantizer.map(|quantizer| quantizer.codes) {
            None => (0, [0.0; 2]),
            Some(InputCodes::Int { bits }) => {
                let half = f32::from(1u8 << (bits - 1));
                (1, [-half, half - 1.0])
            }
            Some(InputCodes::E4m3) => (2, [-448.0, 448.0]),
            Some(InputCodes::E2m1) => (3, [-6.0, 6.0]),
        };
        let (scaling, calibration) = match quantizer.map(|quantizer| quantizer.scale) {
            None => (0, [1.0, 0.0]),
            Some(InputScale::Static { scale, zero }) => (0, [scale, zero]),
            Some(InputScale::Symmetric) => (1, [0.0; 2]),
            Some(InputScale::Asymmetric) => (2, [0.0; 2]),
            Some(InputScale::E4m3Times(unit)) => (3, [unit, 0.0]),
            Some(InputScale::PowerOfTwo) => (4, [0.0; 2]),
        };
        RawInput {
            sources: address(&self.sources),
            column_scales: address(&self.column_scales),
            columns: self.layout.device_cols() as u32,
            code,
            scaling,
            group: quantizer.map_or(cols, |quantizer| quantizer.group.min(cols)) as u32,
            range,
            calibration,
        }
    }
}

/// The launches that come before a product, each as the width that it writes, or 0 if it is not
/// needed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Preparation {
    quantized: usize,
    gathered: usize,
}

impl Preparation {
    /// What serves all of `layouts`.
    pub fn of<'a>(layouts: impl IntoIterator<Item = &'a Layout>) -> Self {
        let (mut all, mut widest, mut gathers) = (Self::default(), 0, false);
        for layout in layouts {
            all.quantized = layout.quantizer.map_or(all.quantized, |_| layout.cols);
            gathers |= layout.sources.is_some() || layout.column_scales.is_some();
            widest = widest.max(layout.device_cols());
        }
        Self { gathered: if gathers { widest } else { 0 }, ..all }
    }

    /// The same, but sure to copy an input that is `cols` wide.
    pub fn copying(self, cols: usize) -> Self {
        if self.scratch_cols() == 0 { Self { gathered: cols, ..self } } else { self }
    }

    pub fn scratch_cols(self) -> usize {
        carved_cols([self.quantized, self.gathered])
    }
}

impl Program {
    /// Returns `x` as `w` must see it, with a row for each row of the product. With `by_token`,
    /// `w` is routed and `x` has a row for each token.
    pub(crate) fn prepare(
        &mut self,
        x: &View,
        w: Operand,
        by_token: bool,
        scratch: Option<&View>,
    ) -> Result<View> {
        let mut needs = Preparation::of(w.matrices().iter().map(|matrix| &matrix.layout));
        if by_token {
            needs = needs.copying(x.cols);
        }
        if needs.scratch_cols() == 0 {
            return Ok(x.clone());
        }
        let scratch = scratch.ok_or_else(|| Error::Invalid("this matrix needs scratch".into()))?;
        require!(scratch.dtype == x.dtype, "{:?} scratch for {:?} inputs", scratch.dtype, x.dtype);
        let rows = w.routed().map_or(x.rows, |routed| routed.rows);
        let [quantized, gathered] = scratch.carve(rows, [needs.quantized, needs.gathered])?;

        let (mut from, mut by_token) = (x.clone(), by_token);
        for (name, to, threads) in
            [("quantize", quantized, 1), ("gather", gathered, needs.gathered)]
        {
            if to.cols == 0 {
                continue;
            }
            let mut launch = Launch::per_column(Source::Input, name, &to, threads);
            w.matrices().iter().for_each(|matrix| matrix.lend(&mut launch));
            let params = Prepare {
                x: launch.view(&from),
                out: launch.view(&to),
                input: w.matrices()[0].input(),
                origins: launch.array(w.routed().map(|routed| &routed.routes.origins)),
                experts: launch.array(w.routed().map(|routed| &routed.projection.inputs)),
                width: x.cols as u32,
                by_token: by_token.into(),
            };
            launch.finish(params, self);
            (from, by_token) = (to, false);
        }
        Ok(from)
    }
}
