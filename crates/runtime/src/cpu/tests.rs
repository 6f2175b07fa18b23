//! Each cpu kernel against the reference, on awkward shapes, at each SIMD level.

use approx::assert_abs_diff_eq;
use bloomery_checkpoint::{
    Activation, Code, Dense, FloatType, Granularity, Quantized, Rope, RopeScaling, Scheme, Weight,
};
use fastrand::Rng;
use pulp::Arch;

use crate::{Attention, Matrix, Op, Operands, Pass, Stage, reference};

/// Sums of up to a hundred f32 terms in another order, relative to the largest output.
const SUMMATION_ORDER: f32 = 1e-5;

fn random(rng: &mut Rng, tokens: usize, width: usize) -> Matrix {
    Matrix::zeros(tokens, width).map(|_| 6.0 * rng.f32() - 3.0)
}

fn check(op: Op, width: usize, weights: &[Weight], inputs: &[&Matrix], pass: Pass) {
    let stage = Stage { name: None, op, inputs: Vec::new(), width, head_dim: None, per_tile: None };
    let operands = Operands { weights: weights.to_vec(), ..Operands::default() };
    let expected = reference::eval(&stage, &operands, inputs, pass);
    let peak = expected.values().iter().fold(0.0, |peak, x| x.abs().max(peak));
    for arch in [Arch::Scalar, Arch::new()] {
        let found = super::eval_with(arch, &stage, &operands, inputs, pass);
        assert_abs_diff_eq!(found.values(), expected.values(), epsilon = SUMMATION_ORDER * peak);
    }
}

fn random_weight(rng: &mut Rng, shape: [usize; 2]) -> Weight {
    let scale_type = [FloatType::F32, FloatType::F16, FloatType::Bf16][rng.usize(..3)];
    let code = match rng.u8(..12) {
        0 | 1 => {
            return Weight::Dense(Dense::from_f32(
                scale_type,
                shape,
                random(rng, shape[0], shape[1]).values(),
            ));
        }
        9 => Code::Fp8,
        10 => Code::Fp4,
        11 => Code::Iq4,
        bits => Code::Int(bits),
    };
    let granularities = [
        Granularity::Tensor,
        Granularity::Channel,
        Granularity::Group(7),
        Granularity::Block(5, 16),
    ];
    let granularity = granularities[rng.usize(..4)];
    let (zero_point, group_index) =
        (matches!(code, Code::Int(_)) && rng.bool(), granularity == granularities[2] && rng.bool());
    let (offset, column_scale) = (rng.bool(), rng.bool().then_some(FloatType::F32));
    let scheme = Scheme {
        zero_point,
        offset,
        group_index,
        column_scale,
        ..Scheme::new(code, granularity, scale_type)
    };
    let [bands, groups] = scheme.grid(shape);
    let scales = (0..bands * groups).map(|_| scale_type.round(rng.f32())).collect();
    let g_idx = group_index.then(|| (0..shape[1]).map(|_| rng.u32(..groups as u32)).collect());
    // Clearing one bit keeps FP8 clear of its NaN.
    let mask = if code == Code::Fp8 { 0xbf } else { 0xff >> (8 - code.bits()) };
    let mut draw = |count| (0..count).map(|_| rng.u8(..) & mask).collect::<Vec<_>>();
    let codes = draw(shape[0] * shape[1]);
    let mut weight = Quantized::new(
        shape,
        scheme,
        &codes,
        scales,
        zero_point.then(|| draw(bands * groups)),
        g_idx,
    );
    if offset {
        weight = weight.with_offsets(random(rng, bands, groups).values().to_vec());
    }
    if column_scale.is_some() {
        weight = weight.with_column_scales(random(rng, 1, shape[1]).values().to_vec());
    }
    Weight::Quantized(weight)
}

#[test]
fn products_and_lookups_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..400 {
        let shape = [rng.usize(2..150), [8, 48, 96, rng.usize(8..100)][rng.usize(..4)]];
        let weights = [random_weight(rng, shape)];
        let ids: Vec<_> = (0..rng.usize(1..9)).map(|_| rng.u32(..shape[0] as u32)).collect();
        let (x, pass) = (random(rng, ids.len(), shape[1]), Pass::together(&ids, 0));
        check(
            Op::Linear { modules: vec![String::new()], epilogues: Vec::new() },
            shape[0],
            &weights,
            &[&x],
            pass,
        );
        check(Op::Embed { module: String::new(), scale: 1.5 }, shape[1], &weights, &[], pass);
    }
}

#[test]
fn attention_matches_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for (tokens, start, window) in
        [(1, 0, None), (71, 0, None), (70, 0, None), (1, 33, Some(5)), (9, 4, Some(1))]
    {
        let shape = Attention {
            heads: 6,
            kv_heads: 2,
            head_dim: 10,
            scale: 0.3,
            window,
            tile: (tokens == 70).then_some(35),
        };
        let q = random(rng, tokens, 60);
        let [k, v] = [0, 1].map(|_| random(rng, start + tokens, 20));
        check(
            Op::Attention(shape),
            60,
            &[],
            &[&q, &k, &v],
            Pass::together(&vec![0; tokens], start),
        );
    }
}

#[test]
fn pointwise_operations_match_the_reference() {
    let rng = &mut Rng::with_seed(3);
    let [a, b, gain] = [5, 5, 1].map(|tokens| random(rng, tokens, 42));
    let pass = Pass::together(&[0; 5], 17);
    for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
        check(Op::Gated(activation), 42, &[], &[&a, &b], pass);
    }
    let rope = Rope {
        rotary_share: 0.6,
        amplitude: 1.2,
        ..Rope::new(500.0, RopeScaling::Dynamic { factor: 2.0, trained: 8 })
    };
    check(Op::Rope { rope, head_dim: 14 }, 42, &[], &[&a], pass);
    let gain = Weight::Dense(Dense::from_f32(FloatType::Bf16, [1, 42], gain.values()));
    check(
        Op::RmsNorm { module: String::new(), eps: 0.1, plus_one: false },
        42,
        &[gain],
        &[&a],
        pass,
    );
}
