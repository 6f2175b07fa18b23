//! Routing, the routed products and the weighted sum.

use bloomery_kernels::{
    Activation, Codes, DType, Experts, Gpu, InputCodes, InputScale, Layout, Program, Quantizer,
    Routes, Routing, View,
};
use fastrand::Rng;

use crate::input::quantize;
use crate::support::{DTYPES, Expected, Guarded, assert_close, gpu, random, round, strided};
use crate::weights::{AFFINE4, INT4, INT8, Kind, NVFP4, TABLE, Weights};

const ACTIVATION: Activation = Activation::GeluTanh;
const OUTER: usize = 37;
const INNER: usize = 21;

/// Every layout. Their number is no multiple of three, so each comes to each projection.
const MIXED: [Kind; 8] = [
    Kind::Grouped(INT4, 64),
    Kind::Grouped(INT4, 16),
    Kind::Scattered(INT4, 3),
    Kind::Grouped(INT8, 7),
    Kind::Grouped(Codes::Fp8, 128),
    Kind::Grouped(NVFP4, 16),
    Kind::Grouped(TABLE, 32),
    Kind::Grouped(AFFINE4, 32),
];

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    experts: usize,
    routing: Routing,
    /// Whether the matrices differ in layout, and some quantize their input.
    mixed: bool,
}

fn case(tokens: usize, experts: usize, top_k: usize) -> Case {
    Case {
        tokens,
        experts,
        routing: Routing { top_k, normalize: top_k.is_multiple_of(2) },
        mixed: false,
    }
}

/// Only gate and up take one, since the inputs of down are not known to the last bit.
fn quantizer(case: Case, matrix: usize) -> Option<Quantizer> {
    let scale = InputScale::Static { scale: 0.1 + 0.01 * matrix as f32, zero: 0.0 };
    let quantizer = Quantizer { codes: InputCodes::Int { bits: 4 }, group: OUTER, scale };
    (case.mixed && matches!(matrix % 9, 0 | 4)).then_some(quantizer)
}

/// The output of `expert` for the token `x`.
fn run_expert(case: Case, dtype: DType, w: &[Weights], expert: usize, x: &[f32]) -> Vec<Expected> {
    let product = |matrix: usize, row| {
        let seen = quantizer(case, matrix).map_or(x.to_vec(), |quantizer| quantize(quantizer, x));
        Expected::sum(w[matrix].terms(row, seen.into_iter().map(|x| round(dtype, x))))
    };
    let gate = |row| product(3 * expert, row).rounded(dtype);
    let gated = (0..INNER).map(|row| gate(row).gate(ACTIVATION, product(3 * expert + 1, row)));
    let gated: Vec<_> = gated.map(|gated| gated.rounded(dtype)).collect();
    let down = |row| {
        let sum = Expected::sum(w[3 * expert + 2].terms(row, gated.iter().map(|x| x.value)));
        let carried = w[3 * expert + 2].terms(row, gated.iter().map(|x| x.slack)).map(f64::abs);
        Expected { slack: sum.slack + carried.sum::<f64>(), ..sum }.rounded(dtype)
    };
    (0..OUTER).map(down).collect()
}

fn expected(case: Case, dtype: DType, w: &[Weights], x: &[f32], logits: &[f32]) -> Vec<Expected> {
    let Routing { top_k, normalize } = case.routing;
    let mut all = Vec::new();
    for (x, logits) in x.chunks(OUTER).zip(logits.chunks(case.experts)) {
        let mut ranked: Vec<_> = (0..case.experts).collect();
        ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        let mass = |&expert: &usize| f64::from(logits[expert]).exp();
        let total: f64 =
            ranked[..if normalize { top_k } else { case.experts }].iter().map(mass).sum();
        let outputs = ranked[..top_k]
            .iter()
            .map(|expert| (mass(expert) / total, run_expert(case, dtype, w, *expert, x)));
        let outputs: Vec<_> = outputs.collect();
        all.extend((0..OUTER).map(|column| {
            let sum = Expected::sum(outputs.iter().map(|(weight, y)| weight * y[column].value));
            let carried: f64 = outputs.iter().map(|(weight, y)| weight * y[column].slack).sum();
            Expected { slack: sum.slack + carried, ..sum }
        }));
    }
    all
}

fn random_experts(gpu: &Gpu, rng: &mut Rng, dtype: DType, case: Case) -> Vec<Weights> {
    let one = |matrix: usize| {
        let kind = if case.mixed { MIXED[matrix % MIXED.len()] } else { Kind::Dense(dtype) };
        let shape = if matrix % 3 == 2 { [OUTER, INNER] } else { [INNER, OUTER] };
        let adjust =
            |layout| quantizer(case, matrix).into_iter().try_fold(layout, Layout::with_quantizer);
        Weights::with(gpu, rng, kind, shape, adjust)
    };
    (0..3 * case.experts).map(one).collect()
}

/// Captures the mixture once, and launches it for each of `routers`' logits.
fn check_routers(gpu: &mut Gpu, dtype: DType, case: Case, routers: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let (rng, rows) = (&mut Rng::with_seed(7), case.tokens * case.routing.top_k);
    let w = random_experts(gpu, rng, dtype, case);
    let x = random(rng, dtype, case.tokens * OUTER, 1.0);
    let is_finite = |logits: &&Vec<f32>| logits.iter().all(|logit| logit.is_finite());
    let expected: Vec<_> = routers
        .iter()
        .take_while(is_finite)
        .map(|logits| expected(case, dtype, &w, &x, logits))
        .collect();

    let (layouts, matrices): (Vec<_>, _) = w.into_iter().map(|w| (w.layout, w.matrix)).unzip();
    let experts = Experts::new(gpu, matrices).unwrap();
    let scratch = View::new(gpu, dtype, rows, Experts::scratch_cols(&layouts)).unwrap();
    let (x, routes) = (strided(gpu, dtype, OUTER, &x), Routes::new(gpu, rows).unwrap());
    let logits = View::new(gpu, dtype, case.tokens, case.experts).unwrap();
    let (mut program, out) = (Program::default(), Guarded::new(gpu, dtype, case.tokens, OUTER));
    program
        .experts(&experts, case.routing, ACTIVATION, [&x, &logits], (&routes, &scratch), &out.view)
        .unwrap();
    let graph = gpu.capture(program).unwrap();
    drop(experts);

    let launch = |router: &Vec<f32>| {
        logits.write(router).unwrap();
        graph.launch().unwrap();
        out.read()
    };
    let found: Vec<_> = routers.iter().map(launch).collect();
    found
        .iter()
        .zip(&expected)
        .for_each(|(found, expected)| assert_close(case, dtype, found, expected));
    found
}

fn check(cases: &[Case]) {
    let mut gpu = gpu();
    let rng = &mut Rng::with_seed(8);
    for dtype in DTYPES {
        for &case in cases {
            // The second has many ties, and in the third every token takes the first experts.
            let count = case.tokens * case.experts;
            let distinct = random(rng, dtype, count, 2.0);
            let tied = distinct.iter().rev().map(|logit| logit.round()).collect();
            check_routers(&mut gpu, dtype, case, &[distinct, tied, vec![0.5; count]]);
        }
    }
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn one_captured_step_follows_the_router() {
    check(&[case(1, 1, 1), case(1, 4, 2), case(1, 3, 3), case(1, 70, 5)]);
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn each_token_of_a_prompt_takes_its_own_experts() {
    // The last gives an expert more rows than a block takes.
    check(&[case(2, 35, 1), case(9, 5, 3), case(131, 3, 2)]);
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn experts_may_differ_in_layout() {
    check(&[case(1, 8, 7), case(5, 8, 2)].map(|case| Case { mixed: true, ..case }));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn a_nan_logit_spoils_only_its_own_token() {
    let mut gpu = gpu();
    let logits = vec![0.0, f32::NAN, 1.0, 2.0, 0.0, 1.0];
    let found = check_routers(&mut gpu, DType::F16, case(2, 3, 2), &[logits]).concat();
    assert!(found[..OUTER].iter().all(|y| y.is_nan()), "{found:?}");
    assert!(found[OUTER..].iter().all(|y| y.is_finite()), "{found:?}");
}
