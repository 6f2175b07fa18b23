//! The threaded cpu backend. Weights stay in their stored type and are widened a few rows at a
//! time, in cache. SIMD is chosen at run time.

mod attention;
mod decode;
mod linear;
mod pointwise;
#[cfg(test)]
mod tests;

use pulp::Arch;

use crate::{Epilogue, Matrix, Op, Operands, Pass, Stage};

pub fn eval(stage: &Stage, operands: &Operands, inputs: &[&Matrix], pass: Pass) -> Matrix {
    eval_with(Arch::new(), stage, operands, inputs, pass)
}

fn eval_with(
    arch: Arch,
    stage: &Stage,
    operands: &Operands,
    inputs: &[&Matrix],
    pass: Pass,
) -> Matrix {
    match &stage.op {
        Op::Embed { .. } => {
            let mut y = Matrix::zeros(pass.ids.len(), stage.width);
            for (row, &id) in y.rows_mut().zip(pass.ids) {
                decode::row(&operands.weights[0], id as usize, row);
            }
            y
        }
        Op::RmsNorm { eps, .. } => pointwise::rms_norm(arch, inputs[0], &operands.weights[0], *eps),
        Op::Linear { epilogues, .. } => {
            let product = linear::product(arch, inputs[0], &operands.weights);
            epilogues.iter().fold(product, |y, epilogue| match *epilogue {
                Epilogue::Bias => pointwise::add_rows(y, &operands.bias),
                Epilogue::Residual => pointwise::add_rows(y, inputs[1].values()),
                Epilogue::GatedBy(activation) => pointwise::gated(activation, inputs[1], y),
                Epilogue::GatedHalves(activation) => {
                    let [gate, up] = [0, stage.width].map(|start| y.slice(start, stage.width));
                    pointwise::gated(activation, &gate, up)
                }
            })
        }
        Op::Bias { .. } => pointwise::add_rows(inputs[0].clone(), &operands.bias),
        Op::Rope { rope, head_dim } => pointwise::rope(inputs[0], rope, *head_dim, pass),
        Op::Attention(shape) => attention::attend(arch, shape, inputs, pass.start),
        Op::Gated(activation) => pointwise::gated(*activation, inputs[0], inputs[1].clone()),
        Op::Add => pointwise::add_rows(inputs[0].clone(), inputs[1].values()),
        Op::Cache | Op::Copy => inputs[0].clone(),
        Op::Slice { start } => inputs[0].slice(*start, stage.width),
    }
}
