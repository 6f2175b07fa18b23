//! Carries the calibrated scales of activations and of the KV cache. Dropping one is a loss.

use std::collections::{BTreeMap, HashMap};

use bloomery_checkpoint::format::Format;
use bloomery_checkpoint::{FloatType, Model, Tensor, some_of};

use crate::{Error, Plan, Result};

impl Plan {
    /// Fills `activation_scales`, under the roles that a reader of the output will give them.
    pub(crate) fn carry_scales(&mut self, source: &Model) -> Result<()> {
        let same_format = self.format == source.format;
        let keeps_cache = same_format || self.output.holds_kv_cache(source.kv_cache_scheme());
        let steps: HashMap<_, _> =
            self.steps.iter().map(|s| (s.source.role.name.as_str(), s)).collect();
        let (mut carried, mut dropped, mut inverted) = (BTreeMap::new(), Vec::new(), 0);
        for (name, tensor) in source.activation_scales()? {
            let values = tensor.to_f32();
            if values.iter().flatten().any(|value| !value.is_finite()) {
                let problem = format!("`{name}` holds NaN or infinite values");
                return Err(Error::refused(problem, "the source is damaged; calibrate it again"));
            }
            let (owner, suffix) = name.rsplit_once('.').unwrap_or_default();
            let takes_any = same_format || self.format == Format::CompressedTensors;
            let step = steps.get(owner);
            let kept = match step.map(|step| (&step.source.activations, &step.target.activations)) {
                None => {
                    keeps_cache
                        && (takes_any || ["k_scale", "v_scale", "kv_scale"].contains(&suffix))
                }
                Some((old, new)) if suffix.starts_with("output") => {
                    old.agrees_with(new) && (same_format || new.output.is_some())
                }
                Some((old, new)) => {
                    old.agrees_with(new) && (takes_any || suffix.ends_with("scale"))
                }
            };
            let says_nothing =
                suffix.ends_with("zero_point") && tensor.data.iter().all(|&byte| byte == 0);
            let value = match values.as_deref() {
                _ if !kept => {
                    dropped.extend((!says_nothing).then_some(name));
                    continue;
                }
                Some(&[value]) if !same_format => value,
                _ => {
                    carried.insert(name, tensor);
                    continue;
                }
            };
            // NVFP4's global input scale divides in compressed-tensors, and multiplies in ModelOpt.
            let is_fp4 = step
                .and_then(|s| s.target.activations.input.as_ref())
                .is_some_and(|input| input["type"] == "float" && input["num_bits"] == 4);
            let (suffix, new) = match suffix {
                "input_scale" if is_fp4 => ("input_global_scale", value.recip()),
                "input_global_scale" => ("input_scale", value.recip()),
                _ => (suffix, value),
            };
            inverted += usize::from(new != value && f64::from(new) * f64::from(value) != 1.0);
            let shape: &[usize] = if self.format == Format::CompressedTensors { &[1] } else { &[] };
            carried.insert(
                format!("{owner}.{suffix}"),
                Tensor::from_f32(FloatType::F32, shape, &[new]),
            );
        }

        if inverted > 0 {
            self.losses.push(format!(
                "{inverted} global input scales round, as their reciprocals are stored"
            ));
        }
        let differing = || {
            self.steps.iter().filter(|s| !s.source.activations.agrees_with(&s.target.activations))
        };
        if !dropped.is_empty() {
            let (count, some) = (dropped.len(), some_of(&dropped, 2));
            self.losses.push(format!("{count} calibrated activation scales are dropped: {some}"));
        } else if differing().any(|step| !step.target.activations.is_empty()) {
            let warning = "asks engines to quantize activations otherwise than the source does";
            self.warnings.push(format!("{} {warning}", self.format));
        } else if differing().next().is_some()
            || (!keeps_cache && source.kv_cache_scheme().is_some())
        {
            let warning = "the source asks engines to quantize activations on the fly, and the output does not";
            self.warnings.push(warning.into());
        }
        self.activation_scales = carried;
        Ok(())
    }

    /// The static activation scales, under their stored names.
    pub(crate) fn stored_scales(&self) -> BTreeMap<String, &Tensor> {
        let targets = self.steps.iter().map(|step| &step.target);
        let stored: HashMap<_, _> = targets.map(|m| (m.role.name.as_str(), &m.stored_as)).collect();
        let name = |role: &str| {
            let (owner, suffix) = role.rsplit_once('.').unwrap_or_default();
            let owner =
                stored.get(owner).map_or_else(|| self.naming.spell(owner), |&name| name.clone());
            format!("{owner}.{}", self.output.scale_key(suffix))
        };
        self.activation_scales.iter().map(|(role, tensor)| (name(role), tensor)).collect()
    }
}
