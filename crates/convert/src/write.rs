//! Carries out a plan, holding one module at a time.

use std::path::Path;

use bloomery_checkpoint::container::{Metadata, Spec, Writer};
use bloomery_checkpoint::json::{self, Object};
use bloomery_checkpoint::{
    Dense, Encoding, FloatType, Model, Module, Progress, Tensor, Unit, Weight,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::plan::Stored;
use crate::{Action, Error, Plan, Result, Step, rtn};

/// What became of one module.
#[derive(Clone, Copy, Default)]
pub struct Written {
    /// The values that differ from the source's.
    pub changed: usize,
    /// The L2 error over the weight and bias, relative to the source.
    pub error: f64,
    /// The digest of what was chosen for it, where that is not exactly the source.
    pub chosen: Option<[u8; 32]>,
}

/// Writes config.json and the weights, and returns what became of each step.
pub fn weights(
    source: &Model,
    plan: &Plan,
    folder: &Path,
    progress: &dyn Progress,
) -> Result<Vec<Written>> {
    json::write(&folder.join("config.json"), &plan.config)?;
    let block = plan.config.get("quantization_config").and_then(|block| block.as_object());
    if let Some((name, settings)) = block.and_then(|block| plan.output.side_file(block)) {
        json::write(&folder.join(name), &settings)?;
    }
    let total: usize = plan.stored.iter().map(Stored::bytes).sum();
    progress.start("writing", total as u64, Unit::Bytes);
    let shards = shard(&plan.stored, plan.shard_bytes);
    let (mut written, mut weight_map) = (Vec::new(), Object::new());
    let scales = plan.stored_scales();
    for (index, modules) in shards.iter().enumerate() {
        let name = match shards.len() {
            1 => "model.safetensors".to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let scales = || scales.iter().filter(|_| index == 0);
        let mut specs: Vec<_> = modules.iter().flat_map(|module| module.specs.clone()).collect();
        specs.extend(scales().map(|(name, tensor)| Spec::new(name, tensor.dtype, &tensor.shape)));
        weight_map.extend(specs.iter().map(|spec| (spec.name.clone(), json!(name))));

        // transformers refuses a file that does not name its framework.
        let mut writer = Writer::create(
            &folder.join(&name),
            specs,
            &Metadata::from([("format".into(), "pt".into())]),
        )?;
        scales().try_for_each(|(name, tensor)| writer.write(name, tensor))?;
        for stored in *modules {
            let mut parts = (Vec::new(), Vec::new());
            for step in &plan.steps[stored.steps.clone()] {
                let (weight, bias, outcome) = carry_out(source, step, recode)?;
                parts.0.push(weight);
                parts.1.extend(bias);
                written.push(outcome);
            }
            let tensors = encode(plan, stored, &parts.0, &parts.1)?;
            stored
                .specs
                .iter()
                .zip(&tensors)
                .try_for_each(|(spec, tensor)| writer.write(&spec.name, tensor))?;
            progress.advance(stored.bytes() as u64);
        }
        writer.finish()?;
    }
    if shards.len() > 1 {
        let index = [
            ("metadata".into(), json!({"total_size": total})),
            ("weight_map".into(), weight_map.into()),
        ];
        json::write(&folder.join("model.safetensors.index.json"), &Object::from_iter(index))?;
    }
    Ok(written)
}

/// Splits `modules` into runs of at most `limit` bytes. A module is never split.
fn shard(modules: &[Stored], limit: usize) -> Vec<&[Stored]> {
    let mut filled = modules[0].bytes();
    let fits = |_: &Stored, next: &Stored| {
        let fits = next.bytes() == 0 || filled + next.bytes() <= limit;
        filled = next.bytes() + if fits { filled } else { 0 };
        fits
    };
    modules.chunk_by(fits).collect()
}

/// The tensors of one stored module, from the weights and biases of its parts.
fn encode(
    plan: &Plan,
    stored: &Stored,
    weights: &[Weight],
    biases: &[Weight],
) -> Result<Vec<Tensor>> {
    let weight = Weight::stack(weights).ok_or_else(|| {
        let problem = format!(
            "the parts of `{}` have scales or a group index that they cannot share",
            stored.module.role.name
        );
        Error::refused(problem, "`--to dense` holds them exactly")
    })?;
    let mut tensors = plan.output.encode(&stored.module, &weight);
    if let Some(Weight::Dense(bias)) = Weight::stack(biases) {
        tensors.push(Tensor::new(bias.dtype.dtype(), &bias.shape[..1], bias.data));
    }
    Ok(tensors)
}

/// A module's weight and bias, which must be finite.
pub fn read_finite(source: &Model, module: &Module) -> Result<(Weight, Option<Weight>)> {
    let (weight, bias) = (source.weight(&module.role.name)?, source.bias(&module.role.name)?);
    if !std::iter::once(&weight).chain(&bias).all(is_finite) {
        let problem = format!("`{}` holds NaN or infinite values", module.stored_as);
        return Err(Error::refused(problem, "the source is damaged; save or download it again"));
    }
    Ok((weight, bias))
}

/// What `step` makes of a weight.
pub fn recode(old: &Weight, step: &Step) -> Weight {
    match (step.target.encoding, step.quantizer, old) {
        (Encoding::Dense(dtype), ..) => cast(old, dtype),
        (Encoding::Quantized(stored), Some(scheme), _) => {
            Weight::Quantized(rtn::quantize(old, scheme, stored.scale_type).restated(stored))
        }
        (Encoding::Quantized(stored), None, Weight::Quantized(codes)) => {
            Weight::Quantized(codes.clone().restated(stored))
        }
        (_, None, Weight::Dense(_)) => unreachable!("only a quantizer makes codes of floats"),
    }
}

/// One role's weight and bias as the output will hold them.
pub fn carry_out(
    source: &Model,
    step: &Step,
    recode: fn(&Weight, &Step) -> Weight,
) -> Result<(Weight, Option<Weight>, Written)> {
    let (target, name) = (&step.target, &step.target.role.name);
    let (old, old_bias) = read_finite(source, &step.source)?;
    let new = recode(&old, step);
    let new_bias = old_bias.as_ref().zip(target.bias_type).map(|(bias, dtype)| cast(bias, dtype));

    let mut written = Written::default();
    if !step.action.is_exact() || step.source.bias_type != target.bias_type {
        let pairs = || std::iter::once((&old, &new)).chain(old_bias.iter().zip(&new_bias));
        if !pairs().all(|(_, new)| is_finite(new)) {
            let problem =
                format!("`{name}` has values too large for {}", target.encoding.float_type());
            return Err(Error::refused(problem, "use `--dtype bf16` or `--dtype f32`"));
        }
        let rows = pairs().flat_map(|(old, new)| differences(old, new));
        let (changed, error, norm) =
            rows.fold((0, 0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1, a.2 + b.2));
        let chosen = (changed > 0 || step.action == Action::Quantize)
            .then(|| digest(&new, new_bias.as_ref()));
        written = Written {
            changed,
            error: if changed == 0 { 0.0 } else { (error / norm).sqrt() },
            chosen,
        };
    }
    Ok((new, new_bias, written))
}

pub fn cast(weight: &Weight, dtype: FloatType) -> Weight {
    if weight.encoding() == Encoding::Dense(dtype) {
        return weight.clone();
    }
    let rows = weight.map_rows(|_, values| dtype.encode(values));
    Weight::Dense(Dense { shape: weight.shape(), dtype, data: rows.concat().into() })
}

fn is_finite(weight: &Weight) -> bool {
    !weight
        .map_rows(|_, values| values.iter().fold(true, |finite, x| finite & x.is_finite()))
        .contains(&false)
}

/// For each row: the values that differ, the squared error, and the squared norm of `old`.
pub fn differences(old: &Weight, new: &Weight) -> Vec<(usize, f64, f64)> {
    old.map_rows(|row, old| {
        let mut values = vec![0.0; old.len()];
        new.decode_row(row, &mut values);
        old.iter().zip(values).fold((0, 0.0, 0.0), |(changed, error, norm), (&old, new)| {
            let differs = usize::from(old.to_bits() != new.to_bits());
            (changed + differs, error + f64::from(new - old).powi(2), norm + f64::from(old).powi(2))
        })
    })
}

/// A digest of a module's decoded values.
pub fn digest(weight: &Weight, bias: Option<&Weight>) -> [u8; 32] {
    let rows = |weight: &Weight| {
        weight.map_rows(|_, values| Sha256::digest(FloatType::F32.encode(values)))
    };
    let all: Vec<_> = std::iter::once(weight).chain(bias).flat_map(rows).collect();
    Sha256::digest(all.concat()).into()
}

#[cfg(test)]
mod tests {
    use bloomery_checkpoint::Silent;

    use super::*;
    use crate::Options;

    #[test]
    fn a_sharded_output_reads_back_whole() {
        let source = Model::open(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/ct-fp8-static"),
        )
        .unwrap();
        let mut plan = Plan::new(&source, &Options::default()).unwrap();
        plan.shard_bytes = 40_000;
        let folder = tempfile::tempdir().unwrap();
        weights(&source, &plan, folder.path(), &Silent).unwrap();

        let output = Model::open(folder.path()).unwrap();
        assert!(output.weight_files.len() > 3);
        assert_eq!(output.activation_scales().unwrap(), source.activation_scales().unwrap());
        for name in source.modules().iter().map(|module| &module.role.name) {
            assert_eq!(output.weight(name).unwrap(), source.weight(name).unwrap());
        }
    }
}
