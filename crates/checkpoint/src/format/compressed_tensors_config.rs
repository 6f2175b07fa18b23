//! The config groups of compressed-tensors: which module has which scheme.

use serde_json::{Value, json};

use super::compressed_tensors::Layout;
use super::{Activations, Reader, Reading, float_type_of, object};
use crate::config::Config;
use crate::container::Store;
use crate::json::Object;
use crate::{
    Class, Code, Error, FloatType, Granularity, Ledger, Module, Result, Role, Scheme, Targets,
};

struct Group {
    name: String,
    /// The scale type and the group index are filled in from each module's tensors.
    weights: Option<(Layout, Scheme)>,
    /// Whether the config promises a group index.
    actorder: bool,
    activations: Activations,
}

pub struct Groups {
    groups: Vec<Group>,
    targets: Targets<usize>,
    ignore: Targets,
}

impl Groups {
    pub fn read(block: &Config, ledger: &mut Ledger) -> Result<Self> {
        block.pass_over(&["version", "global_compression_ratio", "kv_cache_scheme"]);
        for key in ["sparsity_config", "moe_sparsity_config", "transform_config"] {
            if block.raw(key).is_some_and(|value| *value != json!({})) {
                let hint = "export the model again without sparsity or transforms";
                return Err(Error::unsupported(format!("a `{key}` that is not empty"), hint));
            }
        }
        let format = block.get::<String>("format")?;
        block.pass_over(&["quantization_status"]);

        let (mut groups, mut targets) = (Vec::new(), Vec::new());
        if let Some(all) = block.section("config_groups")? {
            for name in all.keys() {
                let group = all.require(name, all.section(name)?)?;
                let listed = group.required::<Vec<String>>("targets")?;
                targets.extend(listed.into_iter().map(|target| (target, groups.len())));
                groups.push(Group::read(name, &group, format.as_deref(), ledger)?);
            }
        }
        let ignore = Targets::of(&block.get::<Vec<String>>("ignore")?.unwrap_or_default())?;
        Ok(Self { groups, targets: Targets::new(targets)?, ignore })
    }
}

impl Group {
    fn read(
        name: &str,
        group: &Config,
        shared_format: Option<&str>,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        let activations = Activations {
            input: group.raw("input_activations").cloned(),
            output: group.raw("output_activations").cloned(),
        };
        let format = group.get::<String>("format")?;
        let (mut weights, mut actorder) = (None, false);
        if let Some(args) = group.section("weights")? {
            let format = format.as_deref().or(shared_format);
            let known = [Layout::Packed, Layout::Int, Layout::Float];
            let named = known.into_iter().find(|layout| Some(layout.name()) == format);
            if let (None, Some(format)) =
                (named, format.filter(|f| !["naive-quantized", "mixed-precision"].contains(f)))
            {
                let hint = format!("the formats are {}", known.map(Layout::name).join(", "));
                return Err(Error::unsupported(
                    format!("the compressed-tensors format `{format}`"),
                    hint,
                ));
            }
            let scheme = read_scheme(&args)?;
            let layout = match (named, scheme.code) {
                (Some(layout), code) if (layout == Layout::Float) != (code == Code::Fp8) => {
                    return Err(
                        args.error("type", format!("contradicts the format {}", layout.name()))
                    );
                }
                (Some(layout), _) => layout,
                (None, Code::Int(_)) if format == Some("naive-quantized") => Layout::Int,
                (None, _) => Layout::choose(scheme, &activations),
            };
            actorder = args.raw("actorder").is_some_and(|order| order == "group" || order == true);
            weights = Some((layout, scheme));
            ledger.unknown_keys.extend(args.unread());
        }
        ledger.unknown_keys.extend(group.unread());
        Ok(Self { name: name.into(), weights, actorder, activations })
    }
}

fn read_scheme(args: &Config) -> Result<Scheme> {
    args.pass_over(&["observer", "observer_kwargs", "dynamic", "group_size", "block_structure"]);
    let bits = args.get::<u8>("num_bits")?.unwrap_or(8);
    let zero_point = !args.get("symmetric")?.unwrap_or(true);
    let code = match args.get::<String>("type")?.as_deref() {
        None | Some("int") if (2..=8).contains(&bits) => Code::Int(bits),
        Some("float") if zero_point => {
            return Err(args.unsupported("symmetric", "FP8 is symmetric"));
        }
        Some("float") if bits == 8 => Code::Fp8,
        None | Some("int" | "float") => {
            return Err(args.unsupported("num_bits", "integers have 2 to 8 bits, and floats 8"));
        }
        Some(_) => return Err(args.unsupported("type", "the types are int and float")),
    };
    let strategy = args.get::<String>("strategy")?;
    let granularity = match (strategy.as_deref(), args.get::<i64>("group_size")?) {
        (Some("tensor"), _) | (None, None) => Granularity::Tensor,
        (Some("channel"), _) | (None, Some(-1)) => Granularity::Channel,
        (Some("group") | None, _) => Granularity::Group(args.required_size("group_size")?),
        (Some("block"), _) => match args.required::<[u32; 2]>("block_structure")? {
            [0, _] | [_, 0] => return Err(args.error("block_structure", "has a side of 0")),
            [height, width] => Granularity::Block(height as usize, width as usize),
        },
        _ => {
            return Err(
                args.unsupported("strategy", "the strategies are tensor, channel, group and block")
            );
        }
    };
    Ok(Scheme { zero_point, ..Scheme::new(code, granularity, FloatType::F32) })
}

impl Reader for Groups {
    fn read(&self, stored: &Role, store: &Store, ledger: &mut Ledger) -> Result<Reading> {
        let (name, class) = (stored.name.as_str(), stored.class);
        let key = |suffix: &str| format!("{name}.{suffix}");
        let has = |suffix| store.spec(&key(suffix)).is_some();
        let wanted = class.is_quantizable() && self.ignore.find(&[name], class)?.is_none();
        let Some(&index) = self.targets.find(&[name], class)?.filter(|_| wanted) else {
            if has("weight_scale") {
                let problem = "is stored quantized, but `quantization_config` ignores it or has no target for it";
                return Err(Error::tensor(name, problem));
            }
            return Ok(Reading::default());
        };
        let group = &self.groups[index];
        let reading = Reading {
            quantized: None,
            activations: group.activations.clone(),
            group: Some(group.name.clone()),
        };
        let Some((layout, scheme)) = group.weights else { return Ok(reading) };

        let float =
            store.spec(&key("weight")).is_some_and(|spec| FloatType::of(spec.dtype).is_some());
        if float && !has("weight_scale") {
            ledger.unexpectedly_dense.push(name.into());
            return Ok(Reading::default());
        }
        if !scheme.zero_point && has("weight_zero_point") {
            // Older releases save the zeros of a symmetric scheme.
            if store.load(&key("weight_zero_point"))?.data.iter().any(|&byte| byte != 0) {
                return Err(Error::tensor(
                    name,
                    "has zero points, but its config group says `symmetric`",
                ));
            }
            ledger.ignore(
                key("weight_zero_point"),
                "the zero points of a symmetric scheme are all 0",
            );
        }
        let scheme = Scheme {
            scale_type: float_type_of(store, &key("weight_scale")),
            group_index: group.actorder || has("weight_g_idx"),
            ..scheme
        };
        Ok(Reading { quantized: Some((layout.codec(), scheme)), ..reading })
    }
}

/// Describes `modules`. The commonest scheme of each class is targeted by class, as consumers
/// expect, and the others by exact name, which takes precedence.
pub fn write(modules: &[Module], kv_cache: Option<&Value>) -> Object {
    let mut groups: Vec<(Object, Vec<&Module>)> = Vec::new();
    let mut untouched = Vec::new();
    for module in modules {
        match describe(module) {
            None => untouched.push(&module.role),
            Some(group) => match groups.iter_mut().find(|(known, _)| *known == group) {
                Some((_, members)) => members.push(module),
                None => groups.push((group, vec![module])),
            },
        }
    }
    let mut targets = vec![Vec::new(); groups.len()];
    let mut ignore = Vec::new();
    for (class, class_name) in [(Class::Linear, "Linear"), (Class::Embedding, "Embedding")] {
        let members = |index: usize| groups[index].1.iter().filter(|m| m.role.class == class);
        let present = (0..groups.len()).filter(|&index| members(index).count() > 0);
        let Some(commonest) = present.max_by_key(|&index| members(index).count()) else { continue };
        for (index, targets) in targets.iter_mut().enumerate() {
            if index == commonest {
                targets.push(class_name);
            } else {
                targets.extend(members(index).map(|module| module.role.name.as_str()));
            }
        }
        ignore.extend(untouched.iter().filter(|role| role.class == class).map(|role| &role.name));
    }

    let mut formats: Vec<_> =
        groups.iter().filter_map(|(group, _)| group["format"].as_str()).collect();
    formats.dedup();
    let format = match formats[..] {
        [] => "dense",
        [only] => only,
        _ => "mixed-precision",
    };
    let named = groups.iter().zip(targets).enumerate().map(|(index, ((group, _), targets))| {
        let mut named = object(json!({"targets": targets}));
        named.extend(group.clone());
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

/// A module's config group, less its targets.
fn describe(module: &Module) -> Option<Object> {
    let scheme = module.encoding.scheme();
    if scheme.is_none() && module.activations.is_empty() {
        return None;
    }
    let weights = scheme.map(|scheme| {
        let (strategy, group_size, block) = match scheme.granularity {
            Granularity::Tensor => ("tensor", None, None),
            Granularity::Channel => ("channel", None, None),
            Granularity::Group(size) => ("group", Some(size), None),
            Granularity::Block(height, width) => ("block", None, Some([height, width])),
        };
        json!({
            "num_bits": scheme.code.bits(),
            "type": if scheme.code == Code::Fp8 { "float" } else { "int" },
            "symmetric": !scheme.zero_point,
            "strategy": strategy,
            "group_size": group_size,
            "block_structure": block,
            "actorder": scheme.group_index.then_some("group"),
            "dynamic": false,
        })
    });
    Some(object(json!({
        "format": scheme.map(|scheme| Layout::choose(scheme, &module.activations).name()),
        "weights": weights,
        "input_activations": module.activations.input,
        "output_activations": module.activations.output,
    })))
}
