//! Model families. Each maps its own settings and module names to the shared roles, and says how
//! its fused tensors split.

mod gemma3;
mod internlm2;
pub(crate) mod internvl;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod windows;
mod wrapper;

use std::ops::Range;

use serde_json::json;

use crate::config::Config;
use crate::container::Store;
use crate::json::Object;
use crate::{Error, Result, Settings, Vision};

pub(crate) use wrapper::{Levels, Tower};
pub use wrapper::{Naming, Wrapper};

/// Far more experts, over all layers, than any real model has.
const MAX_EXPERTS: usize = 1 << 17;

pub(crate) static FAMILIES: [&Family; 9] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &gemma3::GEMMA3,
    &phi3::PHI3,
    &internlm2::INTERNLM2,
];

pub struct Family {
    pub model_type: &'static str,
    architecture: &'static str,
    read: fn(&Config, &Store) -> Result<Settings>,
    /// Path segments that this family spells differently: the role's, then its own.
    renames: &'static [(&'static str, &'static str)],
    /// Where the role with this last segment lies in a fused module.
    fused: fn(&str, &Settings) -> Option<Part>,
    output: Output,
}

/// How a model of a family is written.
enum Output {
    /// As itself, with this function stating the settings that are its own.
    Native(fn(&Settings, &mut Object)),
    /// As a family with the same arithmetic, leaving out the listed config keys.
    As(&'static Family, &'static [&'static str]),
}

/// One role's outputs within a fused module.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// The last segment of the fused module's name.
    pub module: &'static str,
    /// The fused module's outputs.
    pub width: usize,
    pub ranges: Vec<Range<usize>>,
}

impl Part {
    /// The name of the fused module that holds `role`.
    pub fn beside(&self, role: &str) -> String {
        let parent = role.rsplit_once('.').map_or("", |(parent, _)| parent);
        format!("{parent}.{}", self.module)
    }

    /// The part `index` of modules that lie one after another.
    fn stacked(module: &'static str, widths: &[usize], index: usize) -> Self {
        let start = widths[..index].iter().sum();
        let ranges = std::iter::once(start..start + widths[index]).collect();
        Self { module, width: widths.iter().sum(), ranges }
    }
}

impl Family {
    pub(crate) fn of(config: &Config) -> Result<&'static Self> {
        let architectures = config.get::<Vec<String>>("architectures")?.unwrap_or_default();
        let name = match (config.get::<String>("model_type")?, architectures.first()) {
            (Some(model_type), _) => model_type,
            (None, Some(architecture)) => architecture.clone(),
            (None, None) => return Err(config.error("model_type", "is missing")),
        };
        let known = FAMILIES.iter().find(|f| f.model_type == name || f.architecture == name);
        known.copied().ok_or_else(|| {
            let wrappers = wrapper::WRAPPERS.map(|wrapper| wrapper.model_type).join(", ");
            let names = FAMILIES.map(|family| family.model_type).join(", ") + ", " + &wrappers;
            let hint = format!("`model_type` in config.json must be one of {names}");
            Error::unsupported(format!("the model family `{name}`"), hint)
        })
    }

    pub(crate) fn settings(&self, config: &Config, store: &Store) -> Result<Settings> {
        (self.read)(config, store)
    }

    /// This family's name for a path made of role names.
    fn spell(&self, name: &str) -> String {
        rename(name, |segment| self.renames.iter().find(|r| r.0 == segment).map(|r| r.1))
    }

    /// The family that a model of this one is written as.
    pub fn written_as(&'static self) -> &'static Self {
        match self.output {
            Output::Native(_) => self,
            Output::As(family, _) => family,
        }
    }

    /// Turns the source's `config` into the output's, keeping the keys that it does not know.
    fn write_config(&self, settings: &Settings, config: &mut Object) {
        match self.output {
            Output::Native(write) => {
                // The output must never send a loader to remote code.
                config.shift_remove("auto_map");
                config.insert("architectures".into(), json!([self.architecture]));
                config.insert("model_type".into(), self.model_type.into());
                settings.write(config);
                write(settings, config);
            }
            Output::As(family, dropped) => {
                config.retain(|key, _| !dropped.contains(&key.as_str()));
                family.write_config(settings, config);
            }
        }
    }
}

/// The role-style name of a module path from any family, without the prefixes that wrappers add.
pub fn canonical_name(name: &str) -> String {
    const WRAPPERS: [&str; 3] = ["_orig_mod", "module", "language_model"];
    let bare: Vec<_> = name.split('.').filter(|segment| !WRAPPERS.contains(segment)).collect();
    if let Some(name) = internvl::role_name(&bare.join(".")) {
        return name;
    }
    let renames = || FAMILIES.iter().flat_map(|family| family.renames);
    let name = rename(&bare.join("."), |segment| renames().find(|r| r.1 == segment).map(|r| r.0));
    match name.split('.').next() {
        Some("layers" | "embed_tokens" | "norm") => format!("model.{name}"),
        _ => name,
    }
}

/// The fused modules in which some family or engine computes `role`.
pub fn fused_parts(role: &str, settings: &Settings) -> Vec<Part> {
    let name = last_segment(role);
    match &settings.vision {
        Some(vision) if Vision::owns(role) => internvl::qkv(name, vision).into_iter().collect(),
        _ => FAMILIES.iter().filter_map(|family| (family.fused)(name, settings)).collect(),
    }
}

/// `qkv_proj` and `gate_up_proj`, as Phi3 and serving engines fuse them.
fn stacked(name: &str, s: &Settings) -> Option<Part> {
    let qkv = [s.heads, s.kv_heads, s.kv_heads].map(|heads| heads * s.head_dim);
    let gate_up = [s.intermediate_size; 2];
    match name {
        "q_proj" => Some(Part::stacked("qkv_proj", &qkv, 0)),
        "k_proj" => Some(Part::stacked("qkv_proj", &qkv, 1)),
        "v_proj" => Some(Part::stacked("qkv_proj", &qkv, 2)),
        "gate_proj" => Some(Part::stacked("gate_up_proj", &gate_up, 0)),
        "up_proj" => Some(Part::stacked("gate_up_proj", &gate_up, 1)),
        _ => None,
    }
}

/// A bias switch. Where the config is silent, a stored tensor that ends in `evidence` decides.
fn has_bias(config: &Config, key: &str, store: &Store, evidence: &str) -> Result<bool> {
    Ok(config.get(key)?.unwrap_or_else(|| store.names().any(|name| name.ends_with(evidence))))
}

/// The number of experts, and how many each token takes.
fn read_experts(
    config: &Config,
    layers: usize,
    defaults: (usize, usize),
) -> Result<(usize, usize)> {
    config.pass_over(&["num_experts", "num_local_experts"]);
    let key = if config.raw("num_experts").is_some() { "num_experts" } else { "num_local_experts" };
    let experts = config.at_most(key, defaults.0, MAX_EXPERTS / layers)?;
    Ok((experts, config.at_most("num_experts_per_tok", defaults.1, experts)?))
}

fn last_segment(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, last)| last)
}

fn rename(name: &str, other: impl Fn(&str) -> Option<&'static str>) -> String {
    name.split('.').map(|segment| other(segment).unwrap_or(segment)).collect::<Vec<_>>().join(".")
}
