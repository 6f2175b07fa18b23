//! What GPTQ can hold, and the config that states it.

use serde_json::{Value, json};

use super::gptq::{Gptq, Version};
use super::gptq_config::{Arguments, BITS, version_of};
use super::output::{
    Writer, asymmetric, caveat, commonest, group_size, integer_obstacle, is_presumed_quantized,
    quantized, whole_group,
};
use super::{Candidate, Codec, Fit, FusedModule, object};
use crate::config::Config;
use crate::json::Object;
use crate::{Class, FloatType, Granularity, Module, Role, Scheme};

pub struct Shared {
    version: Version,
}

impl Shared {
    /// v1 has the most loaders, but cannot hold a zero point of 0, and GPTQModel takes an
    /// asymmetric v1 only from itself. So zero points go into v1 only if they came from it.
    pub fn of(all: &[Candidate], previous: Option<&Object>) -> Self {
        let was_v1 = previous
            .is_some_and(|block| matches!(version_of(&Config::new(block, "")), Ok(Version::V1)));
        let v1_holds = |candidate: &Candidate| match fit(candidate.role, candidate.scheme) {
            Fit::Codes(scheme) => !scheme.zero_point || (was_v1 && candidate.lowest_zero_point > 0),
            Fit::Requantize(..) => false,
            Fit::Floats => true,
        };
        Self { version: if all.iter().all(v1_holds) { Version::V1 } else { Version::V2 } }
    }
}

fn fit(role: &Role, scheme: Scheme) -> Fit {
    let bits = BITS.into_iter().find(|&bits| bits >= scheme.code.bits()).unwrap_or(8);
    match integer_obstacle(scheme, 8) {
        _ if role.class != Class::Linear => Fit::Floats,
        Some(reason) => {
            let groups = Granularity::Group(whole_group(role, scheme));
            Fit::Requantize(asymmetric(bits, groups, FloatType::F16), reason)
        }
        None => {
            let groups = group_size(scheme).map_or(Granularity::Channel, Granularity::Group);
            let Scheme { zero_point, group_index, .. } = scheme;
            Fit::Codes(Scheme {
                zero_point,
                group_index,
                ..asymmetric(bits, groups, FloatType::F16)
            })
        }
    }
}

impl Writer for Shared {
    fn fit(&self, role: &Role, scheme: Scheme) -> Fit {
        fit(role, scheme)
    }

    fn codec(&self, _: &Module, _: Scheme) -> &'static dyn Codec {
        Gptq::new(self.version, true)
    }

    fn config(&self, modules: &[Module], _: Option<&Value>) -> Object {
        let all = quantized(modules).map(|(_, scheme)| Arguments::of(scheme));
        let base = commonest(all).unwrap_or(Arguments::DEFAULT);
        let arguments = |module: &Module| module.encoding.scheme().map(Arguments::of);
        let rule = |name: &str, module: &Module| {
            let pattern = format!("^{}$", regex::escape(name));
            match arguments(module) {
                Some(own) => (own != base).then(|| (format!("+:{pattern}"), own.write().into())),
                None => {
                    is_presumed_quantized(&module.role).then(|| (format!("-:{pattern}"), json!({})))
                }
            }
        };
        let mut dynamic: Object = modules.iter().filter_map(|m| rule(&m.role.name, m)).collect();
        // vLLM matches the rules against the fused name alone.
        let alike = FusedModule::all(modules).into_iter().filter(|f| f.shared(arguments).is_some());
        dynamic.extend(alike.filter_map(|fused| rule(&fused.name, fused.parts[0])));
        let mut block = object(json!({
            "quant_method": "gptq",
            "checkpoint_format": self.version.name(),
            "format": self.version.name(),
            "pack_dtype": "int32",
            "lm_head": quantized(modules).any(|(role, _)| role.name.ends_with(Role::HEAD)),
        }));
        block.extend(base.write());
        block.extend((!dynamic.is_empty()).then(|| ("dynamic".into(), dynamic.into())));
        block
    }

    fn side_file(&self, block: &Object) -> Option<(&'static str, Object)> {
        Some(("quantize_config.json", block.clone()))
    }

    fn caveats(&self, modules: &[Module]) -> Vec<String> {
        let ragged = |(role, scheme): (&Role, Scheme)| {
            role.shape
                .iter()
                .any(|side| !(side * usize::from(scheme.code.bits())).is_multiple_of(32))
        };
        let all = [
            caveat(
                self.version == Version::V2,
                "the zero points call for GPTQ v2; a loader that ignores `checkpoint_format` reads \
                 them off by one",
            ),
            caveat(
                quantized(modules).any(ragged),
                "some rows do not fill whole 32-bit words, which GPTQ's GPU kernels need",
            ),
        ];
        all.into_iter().flatten().collect()
    }
}
