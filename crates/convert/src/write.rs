//! Carries out a plan, holding one module at a time.

use std::path::Path;

use bloomery_checkpoint::internal::container::{Metadata, Spec, Writer};
use bloomery_checkpoint::internal::json::{self, Object};
use bloomery_checkpoint::internal::{FloatTypeExt, Tensor, Weight};
use serde_json::json;

use crate::generic::Carried;
use crate::make::Maker;
use crate::plan::Stored;
use crate::{Error, Plan, Result};

/// Tensors that go into one shard together.
#[derive(Clone, Copy)]
enum Item<'a> {
    Module(&'a Stored),
    Tensor(&'a Carried),
}

impl<'a> Item<'a> {
    fn specs(self) -> &'a [Spec] {
        match self {
            Self::Module(stored) => &stored.specs,
            Self::Tensor(carried) => std::slice::from_ref(&carried.spec),
        }
    }

    fn bytes(&self) -> usize {
        self.specs().iter().map(Spec::bytes).sum()
    }

    /// The tensors of [`Self::specs`].
    fn make(self, plan: &Plan, maker: &mut Maker) -> Result<Vec<Tensor>> {
        let stored = match self {
            Self::Module(stored) => stored,
            Self::Tensor(carried) => return Ok(vec![maker.carry(carried)?]),
        };
        let mut parts = (Vec::new(), Vec::new());
        for step in &plan.steps[stored.steps.clone()] {
            let (weight, bias) = maker.make(step)?;
            parts.0.push(weight);
            parts.1.extend(bias);
        }
        encode(plan, stored, &parts.0, &parts.1)
    }
}

/// Writes config.json and the weights.
pub fn weights(plan: &Plan, maker: &mut Maker, folder: &Path) -> Result<()> {
    json::write(&folder.join("config.json"), &plan.config)?;
    let block = plan.config.get("quantization_config").and_then(|block| block.as_object());
    if let Some((name, settings)) = block.and_then(|block| plan.output.side_file(block)) {
        json::write(&folder.join(name), &settings)?;
    }
    let modules = plan.stored.iter().map(Item::Module);
    let items: Vec<_> = modules.chain(plan.carried.iter().map(Item::Tensor)).collect();
    let total: usize = items.iter().map(Item::bytes).sum();
    let shards = shard(&items, plan.shard_bytes);
    let mut weight_map = Object::new();
    for (index, items) in shards.iter().enumerate() {
        let name = match shards.len() {
            1 => "model.safetensors".to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        // Activation scales go last, as calibration finds them on the way.
        let scales = |maker: &Maker| match index + 1 == shards.len() {
            true => plan.stored_scales(maker.input_peaks()),
            false => Default::default(),
        };
        let mut specs: Vec<_> = items.iter().flat_map(|item| item.specs().to_vec()).collect();
        specs.extend(
            scales(maker).iter().map(|(name, tensor)| Spec::new(name, tensor.dtype, &tensor.shape)),
        );
        weight_map.extend(specs.iter().map(|spec| (spec.name.clone(), json!(name))));

        // transformers refuses a file that does not name its framework.
        let mut writer = Writer::create(
            &folder.join(&name),
            specs,
            &Metadata::from([("format".into(), "pt".into())]),
        )?;
        for item in *items {
            for (spec, tensor) in item.specs().iter().zip(item.make(plan, maker)?) {
                writer.write(&spec.name, &tensor)?;
            }
        }
        scales(maker).iter().try_for_each(|(name, tensor)| writer.write(name, tensor))?;
        writer.finish()?;
    }
    if shards.len() > 1 {
        let index = [
            ("metadata".into(), json!({"total_size": total})),
            ("weight_map".into(), weight_map.into()),
        ];
        json::write(&folder.join("model.safetensors.index.json"), &Object::from_iter(index))?;
    }
    Ok(())
}

/// Splits `modules` into runs of at most `limit` bytes. A module is never split.
fn shard<'a>(modules: &'a [Item<'a>], limit: usize) -> Vec<&'a [Item<'a>]> {
    let mut filled = modules[0].bytes();
    let fits = |_: &Item, next: &Item| {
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

#[cfg(test)]
mod tests {
    use bloomery_checkpoint::{Model, Silent};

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
        weights(&plan, &mut Maker::new(&source, &plan, &Silent), folder.path()).unwrap();

        let output = Model::open(folder.path()).unwrap();
        assert!(output.weight_files.len() > 3);
        assert_eq!(output.activation_scales().unwrap(), source.activation_scales().unwrap());
        for name in source.modules().iter().map(|module| &module.role.name) {
            assert_eq!(output.weight(name).unwrap(), source.weight(name).unwrap());
        }
    }
}
