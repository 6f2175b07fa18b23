//! A quantized `kv_b_proj`, for judging its error.
//!
//! The blocks of its keys run down the columns and those of its values along the rows, so no
//! scheme has its codes, and it is run as f32. To keep how coarsely it was rounded, each value can
//! instead be a group of its own, whose offset is the value and whose scale is its rounding step.

use super::Type;
use super::slot::Slot;
use crate::{
    Code, FloatType, FloatTypeExt, Granularity, Module, Quantized, Scheme, StageKind, Weight,
};

const EACH_VALUE: Granularity = Granularity::Group(1);

/// The scheme of a weight whose pieces have these types, if they are two and either is quantized.
pub fn scheme(kinds: &[Type]) -> Option<Scheme> {
    let [_, _] = kinds else { return None };
    let bits = kinds.iter().filter_map(|kind| Some(kind.encoding().scheme()?.code.bits())).min()?;
    Some(Scheme { offset: true, ..Scheme::new(Code::Int(bits), EACH_VALUE, FloatType::F32) })
}

/// Whether `module` is stated so. llama.cpp then rounds the queries and the attended latents to
/// 8 bits, and not the module's own input.
pub fn is_absorbed(module: &Module) -> bool {
    module.role.kind() == StageKind::KvUp
        && module.encoding.scheme().is_some_and(|own| own.offset && own.granularity == EACH_VALUE)
}

pub fn weight(slot: &Slot, pieces: &[Weight]) -> Option<Weight> {
    let kinds: Vec<_> = pieces.iter().filter_map(|piece| Type::of(piece.encoding())).collect();
    let scheme = scheme(&kinds)?;
    let [values, steps] =
        [pieces.into(), pieces.iter().map(steps_of).collect()].map(|own| slot.restored(own));
    let shape @ [rows, columns] = values.shape();
    let codes = vec![scheme.code.midpoint(); rows * columns];
    let own = Quantized::new(shape, scheme, &codes, steps.to_f32(), None, None);
    Some(Weight::Quantized(own.with_offsets(values.to_f32())))
}

fn steps_of(piece: &Weight) -> Weight {
    let rows = piece.map_rows(|row, values| {
        let spacing = 2.0 * piece.encoding().float_type().unit_roundoff();
        let mut steps: Vec<_> = values.iter().map(|x| spacing * x.abs()).collect();
        piece.quantized().into_iter().for_each(|own| own.row_steps(row, &mut steps));
        steps
    });
    Weight::from_f32(piece.shape(), &rows.concat())
}
