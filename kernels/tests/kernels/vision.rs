//! LayerNorm, the table of positions, and moving rows.

use bloomery_kernels::{Array, DType};
use fastrand::Rng;

use crate::support::{DTYPES, Expected, Guarded, assert_close, gpu, random, round, run, strided};

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn layer_norm_matches() {
    let gpu = gpu();
    let (rng, eps) = (&mut Rng::with_seed(9), 0.01);
    for dtype in DTYPES {
        // With a mean of 300, a variance taken from the mean square would be lost to rounding.
        for (width, mean, has_bias) in [(1, 0.0, true), (37, 0.5, false), (1027, 300.0, true)] {
            let x = random(rng, dtype, 3 * width, 4.0).into_iter().map(|x| round(dtype, x + mean));
            let (x, weight): (Vec<_>, _) = (x.collect(), random(rng, DType::F32, width, 2.0));
            let bias = random(rng, DType::F32, width, if has_bias { 1.0 } else { 0.0 });
            let mut expected = Vec::new();
            for row in x.chunks(width) {
                let row = row.iter().map(|&x| f64::from(x));
                let mean = row.clone().sum::<f64>() / width as f64;
                let variance = row.clone().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
                expected.extend(row.enumerate().map(|(column, x)| {
                    let gain = f64::from(weight[column]) / (variance + f64::from(eps)).sqrt();
                    Expected::sum([x * gain, -mean * gain, bias[column].into()])
                }));
            }
            let (x, out) = (strided(&gpu, dtype, width, &x), Guarded::new(&gpu, dtype, 3, width));
            let [weight, bias] = [weight, bias].map(|values| Array::upload(&gpu, &values).unwrap());
            run(&gpu, |p| p.layer_norm(&x, &weight, has_bias.then_some(&bias), eps, &out.view));
            assert_close(width, dtype, &out.read(), &expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn positions_follow_a_class_token() {
    let gpu = gpu();
    let (rng, width) = (&mut Rng::with_seed(10), 301);
    for dtype in DTYPES {
        let (patches, table) =
            (random(rng, dtype, 4 * width, 2.0), random(rng, DType::F32, 5 * width, 2.0));
        let rows = std::iter::repeat_n(&0.0, width).chain(&patches).zip(&table);
        let expected: Vec<_> = rows.map(|(&x, &at)| Expected::sum([x.into(), at.into()])).collect();
        let (patches, out) =
            (strided(&gpu, dtype, width, &patches), Guarded::new(&gpu, dtype, 5, width));
        run(&gpu, |p| p.positions(&patches, &Array::upload(&gpu, &table)?, &out.view));
        assert_close(width, dtype, &out.read(), &expected);
    }
}

#[test]
#[ignore = "needs a GPU or tools/emulated-gpu"]
fn rows_move_from_either_input_and_a_missing_row_is_nan() {
    let gpu = gpu();
    let (rng, width) = (&mut Rng::with_seed(11), 101);
    let sources = [[0, 4], [1, 1], [0, 0], [1, 0], [0, 4], [1, 2]];
    for (dtype, pieces) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 3)]) {
        let inputs = [5, 2].map(|rows| random(rng, dtype, rows * width, 2.0));
        let views = inputs.each_ref().map(|values| strided(&gpu, dtype, width, values));
        let out = Guarded::new(&gpu, dtype, sources.len() / pieces, pieces * width);
        run(&gpu, |p| p.move_rows(views.each_ref(), &Array::upload(&gpu, &sources)?, &out.view));
        for (found, [input, row]) in out.read().chunks(width).zip(sources) {
            match inputs[input as usize].chunks(width).nth(row as usize) {
                Some(expected) => assert_eq!(found, expected),
                None => assert!(found.iter().all(|x| x.is_nan())),
            }
        }
    }
}
