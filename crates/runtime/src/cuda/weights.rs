//! Hands checkpoint weights to the kernels' repacker.

use bloomery_checkpoint::{Code, Encoding, Model, Module, Weight};
use bloomery_kernels::{Codes, DType, Gpu, Groups, Layout, Matrix, Row};

use super::device_type;
use crate::{Epilogue, Op, Result};

fn module<'a>(model: &'a Model, role: &str) -> &'a Module {
    model.module(role).expect("a graph names its model's modules")
}

pub fn stacked_rows(model: &Model, modules: &[String]) -> usize {
    modules.iter().map(|role| module(model, role).role.shape[0]).sum()
}

/// The layout of the stacked matrix that `op` reads, with activations of type `dtype`.
pub fn layout(model: &Model, op: &Op, dtype: DType) -> Result<Layout> {
    // Stacked modules share an encoding, and have no group index.
    let Module { role, encoding, .. } = module(model, &op.modules()[0]);
    let (rows, cols) = (stacked_rows(model, op.modules()), role.shape[1]);
    let layout = match *encoding {
        Encoding::Dense(stored) if dtype == DType::F32 => {
            Layout::dense(rows, cols, device_type(stored))
        }
        // Tensor cores multiply like types, so the weights take the activations' type.
        Encoding::Dense(_) => Layout::dense(rows, cols, dtype),
        Encoding::Quantized(scheme) => {
            let codes = match scheme.code {
                Code::Int(bits) => Codes::Int { bits: bits.into() },
                Code::Fp8 => Codes::Fp8,
                Code::Fp4 | Code::Iq4 => unreachable!("the plan refuses these"),
            };
            let indexed = scheme.group_index.then(|| model.weight(&role.name)).transpose()?;
            let index = indexed.as_ref().and_then(|weight| weight.quantized()?.g_idx());
            let groups = index.map_or(Groups::Size(scheme.block(role.shape)[1]), Groups::Index);
            Layout::quantized(rows, cols, codes, groups)
        }
    }?;
    let gates_halves = |epilogue: &Epilogue| matches!(epilogue, Epilogue::GatedHalves(_));
    let paired = matches!(op, Op::Linear { epilogues, .. } if epilogues.iter().any(gates_halves));
    Ok(if paired { layout.paired()? } else { layout })
}

/// Uploads `weights`, stacked along the output.
pub fn upload(gpu: &Gpu, layout: &Layout, weights: &[Weight]) -> Result<Matrix> {
    let read_stacked = |mut index: usize, row: &mut Row| {
        for weight in weights {
            match index.checked_sub(weight.shape()[0]) {
                Some(beyond) => index = beyond,
                None => return read_row(weight, index, row),
            }
        }
    };
    Ok(Matrix::upload(gpu, layout.clone(), read_stacked)?)
}

fn read_row(weight: &Weight, index: usize, row: &mut Row) {
    let Weight::Quantized(weight) = weight else {
        return weight.decode_row(index, &mut row.values);
    };
    weight.row_codes(index, &mut row.codes);
    // A group index may leave the last groups unused.
    let groups = row.scales.len();
    row.scales.copy_from_slice(&weight.row_scales(index)[..groups]);
    match weight.row_zeros(index) {
        Some(zeros) => row.zeros.iter_mut().zip(zeros).for_each(|(to, &zero)| *to = zero),
        None => row.zeros.fill(weight.scheme.code.midpoint()),
    }
}
