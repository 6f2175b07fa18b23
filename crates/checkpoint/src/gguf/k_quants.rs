//! Rounds weights to GGUF's k-quants. candle fits the scales and packs the super-blocks.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};

use super::{Type, decode, quantize};
use crate::Weight;

/// `weight`, whose rows are whole blocks, in any type that bloomery writes. A k-quant's scales
/// favour the columns of most `importance`, as they do under llama.cpp's importance matrix.
pub fn quantize_for(weight: &Weight, kind: Type, importance: Option<&[f32]>) -> Weight {
    let dtype = match kind {
        Type::Q4_K => GgmlDType::Q4K,
        Type::Q5_K => GgmlDType::Q5K,
        Type::Q6_K if importance.is_some() => GgmlDType::Q6K,
        _ => return quantize(weight, kind),
    };
    // Given no importance at all, candle would use an older and worse fit.
    let even = vec![1.0; weight.shape()[1]];
    let rows = weight.map_rows(|_, values| {
        let row = Tensor::new(values, &Device::Cpu)?;
        Ok(QTensor::quantize_imatrix(&row, importance.unwrap_or(&even), dtype)?
            .data()?
            .into_owned())
    });
    let rows: candle_core::Result<Vec<_>> = rows.into_iter().collect();
    decode(kind, weight.shape(), rows.expect("a row is whole blocks").concat().into())
}
