//! Launches the kernels of cuda/recurrent.cu, which carry a state from pass to pass.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::memory::require_extents;
use crate::program::{Launch, RawView, Source};
use crate::{Array, Gpu, Position, Program, Result, View};

/// The tokens that a thread of the convolution takes. A chunk of a prompt then fills the device.
const CONVOLVE_SPAN: usize = 16;

// These follow cuda/recurrent.cu.
const TEAMS: usize = 16;
const KEY_DIMS: [usize; 2] = [128, 256];

/// The most blocks on a grid's second axis.
const MAX_VALUE_HEADS: usize = 65535;

/// What one stage keeps between passes, in f32. A pass at position 0 takes it to be all zeros, so
/// it is never cleared.
pub struct State(Array<f32>);

impl State {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Array::new(gpu, len.max(1)).map(Self)
    }

    /// The memory that [`State::new`] takes.
    pub fn bytes(len: usize) -> usize {
        len.max(1).saturating_mul(size_of::<f32>())
    }

    fn require_len(&self, needed: usize) -> Result<()> {
        require!(needed <= self.0.len, "a state of {} values, and {needed} are needed", self.0.len);
        Ok(())
    }
}

/// The gated delta rule. Each value head keeps a matrix `S: [key_dim, value_dim]`, and for each token:
///
/// ```text
/// S ← S · exp(−exp(a_log) · softplus(a + dt_bias))
/// S ← S + k ⊗ sigmoid(b) · (v − Sᵀk)
/// y = Sᵀq / √key_dim
/// ```
///
/// q and k have unit length first. Neighbouring value heads share a key head.
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Added to the squared length of q and of k.
    pub eps: f32,
    /// These two have a value for each value head.
    pub a_log: &'a Array<f32>,
    pub dt_bias: &'a Array<f32>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Convolve {
    x: RawView,
    out: RawView,
    taps: u64,
    state: u64,
    past: u64,
    tokens: u32,
    channels: u32,
    size: u32,
    span: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RawDeltaRule {
    /// q, k, v, b, a and the output.
    views: [RawView; 6],
    a_log: u64,
    dt_bias: u64,
    state: u64,
    past: u64,
    tokens: u32,
    group: u32,
    key_dim: u32,
    value_dim: u32,
    eps: f32,
    scale: f32,
}

impl Program {
    /// Convolves each column of `x` along the tokens, with `taps: [channels, size]` whose last meets
    /// the token itself. `state` holds the `size − 1` rows before `x`.
    pub fn convolve(
        &mut self,
        x: &View,
        taps: &Array<f32>,
        state: &State,
        past: &Position,
        out: &View,
    ) -> Result<()> {
        let (tokens, channels, size) = (x.rows, x.cols, taps.len / x.cols);
        require!(size * channels == taps.len, "{} taps for {channels} channels", taps.len);
        require_extents("a convolution's kernel", channels, size)?;
        out.require_like("a convolution's output", x)?;
        state.require_len((size - 1) * channels)?;
        let span = CONVOLVE_SPAN.max(size - 1);
        let mut launch = Launch::per_column(Source::Recurrent, "convolve", x, channels);
        launch.grid[0] = tokens.div_ceil(span) as u32;
        let params = Convolve {
            x: launch.view(x),
            out: launch.view(out),
            taps: launch.array(taps),
            state: launch.array(&state.0),
            past: launch.array(&past.0),
            tokens: tokens as u32,
            channels: channels as u32,
            size: size as u32,
            span: span as u32,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// `qkv` has q, k and v side by side, and `b` and `a` have a column for each value head.
    pub fn delta_rule(
        &mut self,
        rule: DeltaRule,
        [qkv, b, a]: [&View; 3],
        state: &State,
        past: &Position,
        out: &View,
    ) -> Result<()> {
        let DeltaRule { key_heads, key_dim, value_dim, eps, a_log, dt_bias } = rule;
        let (dtype, tokens, heads) = (qkv.dtype, qkv.rows, a_log.len);
        let [narrow, wide] = KEY_DIMS;
        require!(
            (1..=wide).contains(&key_dim),
            "the delta rule's keys have {key_dim} values, and the kernels take up to {wide}"
        );
        require!(
            heads.is_multiple_of(key_heads) && heads <= MAX_VALUE_HEADS,
            "{heads} value heads cannot share {key_heads} key heads"
        );
        require!(dt_bias.len == heads, "a dt_bias of {} for {heads} heads", dt_bias.len);
        require_extents("the delta rule's values", heads, value_dim)?;
        let (keys, values) = (key_heads * key_dim, heads * value_dim);
        qkv.require_shape("the delta rule's q, k and v", dtype, tokens, 2 * keys + values)?;
        b.require_shape("the delta rule's b", dtype, tokens, heads)?;
        a.require_like("the delta rule's a", b)?;
        out.require_shape("the delta rule's output", dtype, tokens, values)?;
        state.require_len(values * key_dim)?;

        let [q, k, v] = [0..keys, keys..2 * keys, 2 * keys..qkv.cols].map(|part| qkv.columns(part));
        let rows = if key_dim <= narrow { narrow } else { wide };
        let mut launch = Launch::new(Source::Recurrent, dtype, format!("delta_rule_{rows}"))
            .grid([value_dim.div_ceil(TEAMS), heads, 1], 128)
            .shared(TEAMS * (2 * rows + TEAMS + 2) * size_of::<f32>());
        let params = RawDeltaRule {
            views: [&q?, &k?, &v?, b, a, out].map(|view| launch.view(view)),
            a_log: launch.array(a_log),
            dt_bias: launch.array(dt_bias),
            state: launch.array(&state.0),
            past: launch.array(&past.0),
            tokens: tokens as u32,
            group: (heads / key_heads) as u32,
            key_dim: key_dim as u32,
            value_dim: value_dim as u32,
            eps,
            scale: (key_dim as f32).sqrt().recip(),
        };
        launch.finish(params, self);
        Ok(())
    }
}
