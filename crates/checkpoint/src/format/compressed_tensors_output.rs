//! Writes the config groups of compressed-tensors.

use serde_json::{Value, json};

use super::compressed_tensors::choose;
use super::output::{
    Writer, asymmetric, caveat, commonest, integer_obstacle, quantized, whole_group,
};
use super::{Activations, Codec, Fit, FusedModule, object};
use crate::json::Object;
use crate::{Class, Code, Granularity, Module, Role, Scaling, Scheme, StageKind};

pub struct Groups;

impl Writer for Groups {
    fn fit(&self, role: &Role, scheme: Scheme) -> Fit {
        let plain = Fit::Codes(Scheme { scaling: Scaling::Plain, ..scheme });
        match (scheme.code, scheme.scaling) {
            (Code::Fp8, _) => plain,
            (Code::Fp4, Scaling::PowerOfTwo) => Fit::Codes(scheme),
            (Code::Fp4, Scaling::TimesGlobal | Scaling::OverGlobal) => {
                Fit::Codes(Scheme { scaling: Scaling::OverGlobal, ..scheme })
            }
            (code, _) => integer_obstacle(scheme, 8).map_or(plain, |reason| {
                let groups = Granularity::Group(whole_group(role, scheme));
                Fit::Requantize(asymmetric(code.bits(), groups, scheme.scale_type), reason)
            }),
        }
    }

    fn codec(&self, module: &Module, scheme: Scheme) -> &'static dyn Codec {
        choose(scheme, &module.activations).1
    }

    fn activations(&self, module: &Module) -> Activations {
        module.activations.clone()
    }

    fn holds_kv_cache(&self, _: Option<&Value>) -> bool {
        true
    }

    /// The commonest scheme of each class is targeted by class, as consumers expect, and the
    /// others by exact name, which takes precedence. So is the head, which is no Linear in an engine.
    fn config(&self, modules: &[Module], kv_cache: Option<&Value>) -> Object {
        let described: Vec<_> = modules.iter().map(|module| (module, describe(module))).collect();
        let fused = FusedModule::all(modules);
        let mut groups: Vec<(&Object, Vec<&str>)> = Vec::new();
        let mut ignore = Vec::new();
        for (class, class_name) in [(Class::Linear, "Linear"), (Class::Embedding, "Embedding")] {
            let members = || described.iter().filter(|(module, _)| module.role.class == class);
            let Some(usual) = commonest(members().filter_map(|(_, group)| group.as_ref())) else {
                continue;
            };
            for (module, group) in members() {
                let Some(group) = group else {
                    ignore.extend([&module.role.name, &module.stored_as]);
                    continue;
                };
                let by_class = group == usual && module.role.kind() != StageKind::Head;
                let target = if by_class { class_name } else { &module.role.name };
                match groups.iter_mut().find(|(known, _)| *known == group) {
                    Some((_, targets)) if by_class && targets.contains(&target) => {}
                    Some((_, targets)) => targets.push(target),
                    None => groups.push((group, vec![target])),
                }
            }
        }
        ignore.dedup();
        // SGLang tries the class before the names of a fused Linear's parts.
        for whole in fused.iter().filter(|whole| !whole.holds_experts()) {
            let Some(Some(shared)) = whole.shared(describe) else { continue };
            let group = groups.iter_mut().find(|(known, _)| **known == shared);
            if let Some((_, targets)) = group.filter(|(_, targets)| !targets.contains(&"Linear")) {
                targets.push(&whole.name);
            }
        }

        let mut formats: Vec<_> =
            groups.iter().filter_map(|(group, _)| group["format"].as_str()).collect();
        formats.dedup();
        let format = match formats[..] {
            [] => "dense",
            [only] => only,
            _ => "mixed-precision",
        };
        let named = groups.iter().enumerate().map(|(index, (group, targets))| {
            let mut named = object(json!({"targets": targets}));
            named.extend((*group).clone());
            (format!("group_{index}"), Value::from(named))
        });
        object(json!({
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": format,
            "config_groups": named.collect::<Object>(),
            "ignore": ignore,
            "kv_cache_scheme": kv_cache,
        }))
    }

    fn caveats(&self, modules: &[Module]) -> Vec<String> {
        let odd = quantized(modules).any(|(_, scheme)| !scheme.code.bits().is_power_of_two());
        let text = "codes of 3, 5, 6 or 7 bits straddle words, which compressed-tensors 0.12 and \
                    earlier do not expect";
        caveat(odd, text).into_iter().collect()
    }
}

/// A module's config group, less its targets.
fn describe(module: &Module) -> Option<Object> {
    let scheme = module.encoding.scheme();
    if scheme.is_none() && module.activations.is_empty() {
        return None;
    }
    Some(object(json!({
        "format": scheme.map(|scheme| choose(scheme, &module.activations).0),
        "weights": scheme.map(arguments),
        "input_activations": module.activations.input,
        "output_activations": module.activations.output,
    })))
}

fn arguments(scheme: Scheme) -> Object {
    let (strategy, group_size, block) = match scheme.granularity {
        Granularity::Tensor => ("tensor", None, None),
        Granularity::Channel => ("channel", None, None),
        Granularity::Group(size) if scheme.scaling == Scaling::OverGlobal => {
            ("tensor_group", Some(size), None)
        }
        Granularity::Group(size) => ("group", Some(size), None),
        Granularity::Block(height, width) => ("block", None, Some([height, width])),
    };
    let mut arguments = object(json!({
        "num_bits": scheme.code.bits(),
        "type": if matches!(scheme.code, Code::Int(_)) { "int" } else { "float" },
        "symmetric": !scheme.zero_point,
        "strategy": strategy,
        "group_size": group_size,
        "block_structure": block,
        "actorder": scheme.group_index.then_some("group"),
        "dynamic": false,
    }));
    let scale_dtype = match scheme.scaling {
        Scaling::PowerOfTwo => Some("torch.uint8"),
        Scaling::OverGlobal => Some("torch.float8_e4m3fn"),
        _ => None,
    };
    arguments.extend(scale_dtype.map(|dtype| ("scale_dtype".into(), dtype.into())));
    arguments
}
