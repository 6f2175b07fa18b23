//! GEMV, GEMM and the plain f32 product.

use bloomery_kernels::{
    Activation, Array, Codes, Combine, DType, Epilogue, Gpu, Groups, Layout, Matrix, View,
};
use fastrand::Rng;

use crate::support::{ACTIVATIONS, DTYPES, Expected, Guarded, assert_close, gpu, random, run};
use crate::weights::{AFFINE4, INT4, INT8, Kind, NVFP4, TABLE, Weights};

/// `[tokens, outputs, inputs]`: the least there is; ragged in every way; more steps than a GEMV
/// block loads at once; more steps than GEMM has stages; and more than one GEMM block each way.
const SHAPES: [[usize; 3]; 7] =
    [[1, 1, 1], [2, 1, 1], [1, 37, 203], [1, 18, 4261], [7, 37, 459], [131, 133, 77], [1, 32, 256]];

#[derive(Clone, Copy, Debug)]
enum After {
    Nothing,
    Halves(Activation),
    GatedBy(Activation),
    Residual,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    dtype: DType,
    shape: [usize; 3],
    bias: bool,
    after: After,
}

fn check(gpu: &Gpu, case: Case) {
    let Case { kind, dtype, shape: [tokens, outputs, inputs], after, .. } = case;
    let rng = &mut Rng::with_seed((tokens * outputs + inputs) as u64);
    let paired = matches!(after, After::Halves(_));
    let rows = if paired { 2 * outputs } else { outputs };
    let w = Weights::with(gpu, rng, kind, [rows, inputs], if paired { Layout::paired } else { Ok });
    let x = random(rng, dtype, tokens * inputs, 1.0);
    let bias = random(rng, DType::F32, rows, if case.bias { 1.0 } else { 0.0 });
    let other = random(rng, dtype, tokens * outputs, 3.0);

    let expected = (0..tokens * outputs).map(|index| {
        let (token, output) = (index / outputs, index % outputs);
        let product = |row: usize, plus: f32| {
            let terms = w.terms(row, x[token * inputs..].iter().copied());
            Expected::sum(terms.chain([bias[row].into(), plus.into()]))
        };
        match after {
            After::Nothing => product(output, 0.0),
            After::Residual => product(output, other[index]),
            After::GatedBy(act) => Expected::exact(other[index]).gate(act, product(output, 0.0)),
            After::Halves(act) => product(output, 0.0).gate(act, product(outputs + output, 0.0)),
        }
    });
    let expected: Vec<_> = expected.collect();

    let x = View::upload(gpu, dtype, inputs, &x).unwrap();
    let other = View::upload(gpu, dtype, outputs, &other).unwrap();
    let bias = case.bias.then(|| Array::upload(gpu, &bias).unwrap());
    let scratch = w.layout.scratch_cols().map(|cols| View::new(gpu, dtype, tokens, cols).unwrap());
    let combine = match after {
        After::Nothing => Combine::Nothing,
        After::Halves(act) => Combine::GatedHalves(act),
        After::GatedBy(act) => Combine::GatedBy(act, &other),
        After::Residual => Combine::Residual(&other),
    };
    let epilogue = Epilogue { bias: bias.as_ref(), combine };
    let out = Guarded::new(gpu, dtype, tokens, outputs);
    run(gpu, |program| program.linear(&x, &w.matrix, epilogue, scratch.as_ref(), &out.view));
    assert_close(case, dtype, &out.read(), &expected);
}

fn check_shapes(dtypes: &[DType], kinds: &[Kind]) {
    let gpu = gpu();
    for &dtype in dtypes {
        for &kind in kinds {
            for shape in SHAPES {
                check(&gpu, Case { kind, dtype, shape, bias: false, after: After::Nothing });
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn dense_products_match() {
    check_shapes(&[DType::F16], &[Kind::Dense(DType::F16)]);
    check_shapes(&[DType::BF16], &[Kind::Dense(DType::BF16)]);
    check_shapes(&[DType::F32], &DTYPES.map(Kind::Dense));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn int4_products_apply_each_zero_point() {
    check_shapes(&DTYPES, &[16, 32, 64, 128, 192, usize::MAX].map(|g| Kind::Grouped(INT4, g)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn int8_products_apply_each_zero_point() {
    check_shapes(&DTYPES, &[32, 128, usize::MAX].map(|size| Kind::Grouped(INT8, size)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn other_code_widths_match() {
    check_shapes(&DTYPES, &[2, 3, 5, 6].map(|bits| Kind::Grouped(Codes::Int { bits }, 64)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn fp8_products_match() {
    check_shapes(&DTYPES, &[48, 128, usize::MAX].map(|size| Kind::Grouped(Codes::Fp8, size)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn nvfp4_products_apply_both_scales() {
    check_shapes(&DTYPES, &[Kind::Grouped(NVFP4, 16)]);
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn table_products_look_up_each_code() {
    check_shapes(&DTYPES, &[32, 128].map(|size| Kind::Grouped(TABLE, size)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn affine_products_add_each_offset() {
    let [two, five, eight] = [2, 5, 8].map(|bits| Codes::Affine { bits });
    let kinds = [(AFFINE4, 32), (two, 16), (five, 32), (eight, 128), (AFFINE4, 24)];
    check_shapes(&DTYPES, &kinds.map(|(codes, size)| Kind::Grouped(codes, size)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn groups_of_odd_sizes_match() {
    check_shapes(&DTYPES, &[7, 24, 120].map(|size| Kind::Grouped(INT4, size)));
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn a_group_index_selects_scales() {
    let kinds = [Kind::Shuffled(INT4, 64), Kind::Scattered(INT4, 5), Kind::Scattered(INT8, 40)];
    check_shapes(&DTYPES, &kinds);
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn epilogues_match() {
    let gpu = gpu();
    let mut afters = vec![After::Nothing, After::Residual];
    afters.extend(ACTIVATIONS.iter().flat_map(|&act| [After::Halves(act), After::GatedBy(act)]));
    for dtype in DTYPES {
        for kind in [Kind::Dense(dtype), Kind::Grouped(INT4, 64), Kind::Grouped(NVFP4, 16)] {
            for &after in &afters {
                for (tokens, bias) in [(1, false), (1, true), (11, false), (11, true)] {
                    check(&gpu, Case { kind, dtype, shape: [tokens, 69, 70], bias, after });
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn a_nan_fp8_code_makes_its_output_nan() {
    let gpu = gpu();
    let layout = Layout::quantized(2, 8, Codes::Fp8, Groups::Size(8)).unwrap();
    let w = Matrix::upload(&gpu, layout, |index, row| {
        row.codes.fill(0x38); // 1.0
        row.codes[5] = if index == 0 { 0x38 } else { 0xff };
        row.scales.fill(1.0);
    });
    let x = View::upload(&gpu, DType::F16, 8, &[1.0; 8]).unwrap();
    let out = View::new(&gpu, DType::F16, 1, 2).unwrap();
    run(&gpu, |program| program.linear(&x, &w?, Epilogue::default(), None, &out));
    let out = out.read().unwrap();
    assert!(out[0] == 8.0 && out[1].is_nan(), "{out:?}");
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn a_matrix_larger_than_one_upload_arrives_whole() {
    let gpu = gpu();
    let (rows, cols) = (2100, 4096);
    let value = |row: usize, column: usize| (row * cols + column) as f32;
    let w = Matrix::upload(&gpu, Layout::dense(rows, cols, DType::F32).unwrap(), |index, row| {
        row.values.iter_mut().enumerate().for_each(|(column, to)| *to = value(index, column));
    });
    let ids = [0, 2047, 2048, 2099];
    let out = View::new(&gpu, DType::F32, ids.len(), cols).unwrap();
    run(&gpu, |program| program.embed(&Array::upload(&gpu, &ids)?, &w?, 1.0, &out));
    let expected =
        ids.iter().flat_map(|&id| (0..cols).map(move |column| value(id as usize, column)));
    assert!(out.read().unwrap().into_iter().eq(expected));
}

#[test]
fn regular_groups_need_no_gather() {
    let scratch = |groups| Layout::quantized(16, 200, INT4, groups).unwrap().scratch_cols();
    let sequential: Vec<u32> = (0..200).map(|column| column / 32).collect();
    assert_eq!(scratch(Groups::Size(48)), None);
    assert_eq!(scratch(Groups::Size(200)), None);
    assert_eq!(scratch(Groups::Index(&sequential)), None);
    assert_eq!(scratch(Groups::Size(100)), Some(112 + 100));
}
