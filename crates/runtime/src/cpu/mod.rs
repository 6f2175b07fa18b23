//! The threaded cpu backend. Weights stay in their stored type and are widened a few rows at a
//! time, in cache. SIMD is chosen at run time.

mod attention;
mod decode;
mod experts;
mod linear;
mod pointwise;
#[cfg(test)]
mod tests;

use pulp::Arch;

use crate::{Epilogue, Matrix, Op, Operands, Pass, Stage, image};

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
        Op::Embed { scale, .. } => {
            let mut y = Matrix::zeros(pass.ids.len(), stage.width);
            for (row, &id) in y.rows_mut().zip(pass.ids) {
                decode::row(&operands.weights[0], id as usize, row);
            }
            y.map(|x| x * scale)
        }
        Op::RmsNorm { eps, .. } => {
            pointwise::norm(arch, inputs[0], &operands.weights[0], *eps, false)
        }
        Op::Linear { epilogues, .. } => {
            let product =
                linear::product(arch, &operands.input_of(0, inputs[0]), &operands.weights);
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
        Op::Experts(shape) => experts::mix(arch, shape, operands, inputs[0], inputs[1]),
        Op::Patches { size } => pass.image.expect("the tower runs only on an image").patches(*size),
        Op::Positions { grid, .. } => {
            let mut y = Matrix::zeros(0, stage.width);
            for patches in inputs[0].values().chunks(grid * grid * stage.width) {
                y.append(&Matrix::zeros(1, stage.width));
                y.append(&Matrix::new(stage.width, patches.to_vec()));
            }
            pointwise::add_rows(y, &decode::all(&operands.weights[0]))
        }
        Op::LayerNorm { eps, .. } => pointwise::add_rows(
            pointwise::norm(arch, inputs[0], &operands.weights[0], *eps, true),
            &operands.bias,
        ),
        Op::Scale { .. } => {
            let scales = decode::all(&operands.weights[0]);
            Matrix::new(
                stage.width,
                inputs[0]
                    .values()
                    .iter()
                    .zip(scales.iter().cycle())
                    .map(|(x, scale)| x * scale)
                    .collect(),
            )
        }
        Op::Activate(activation) => {
            pointwise::gated(*activation, inputs[0], inputs[0].map(|_| 1.0))
        }
        Op::PixelShuffle { .. } | Op::Splice { .. } => {
            image::gather(&stage.op, stage.width, inputs, pass)
        }
        Op::Cache | Op::Copy => inputs[0].clone(),
        Op::Slice { start } => inputs[0].slice(*start, stage.width),
    }
}
