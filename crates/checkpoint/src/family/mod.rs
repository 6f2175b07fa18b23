//! Model families. Each reads its config into blocks, and says where each role is stored.

mod canonical;
pub mod carried;
mod deepseek_v3;
mod experts;
mod fused;
mod gemma2;
mod gemma3;
mod gemma4;
mod generic_keys;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod internlm2;
pub(crate) mod internvl;
pub mod known_names;
mod llama;
mod ministral;
mod mistral;
mod mixtral;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod shared_keys;
mod smollm3;
pub(crate) mod windows;
mod wrapper;

use std::collections::HashSet;

use serde_json::json;

use crate::config::Config;
use crate::container::Store;
use crate::format::is_all_zeros;
use crate::json::Object;
use crate::{Error, Names, Result, Settings};

pub use canonical::{canonical_name, canonical_parent};
use fused::Fusing;
pub use fused::{Part, fused_parts};
pub(crate) use wrapper::{Levels, Tower};
pub use wrapper::{Naming, Wrapper};

pub(crate) static FAMILIES: [&Family; 25] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &gemma3::GEMMA3,
    &phi3::PHI3,
    &internlm2::INTERNLM2,
    &gpt2::GPT2,
    &ministral::MINISTRAL,
    &ministral::MINISTRAL3,
    &granite::GRANITE,
    &gemma2::GEMMA2,
    &smollm3::SMOLLM3,
    &olmo3::OLMO3,
    &qwen3_next::QWEN3_NEXT,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &gpt_oss::GPT_OSS,
    &deepseek_v3::DEEPSEEK_V3,
    &deepseek_v3::KIMI_K2,
    &glm4_moe::GLM4_MOE,
    &glm4_moe::GLM4_MOE_LITE,
    &gemma4::GEMMA4,
];

pub struct Family {
    pub model_type: &'static str,
    architecture: &'static str,
    read: fn(&Config, &Store) -> Result<Settings>,
    /// The names of its stages and roles.
    names: &'static Names,
    storage: Storage,
    output: Output,
}

/// How a family's checkpoints depart from one `[out, in]` tensor under each role's name.
struct Storage {
    /// Path segments that it spells differently: the role's, then its own.
    renames: &'static [(&'static str, &'static str)],
    fused: Fusing,
    /// Whether its projections are `Conv1D` modules, whose weights are `[in, out]`.
    transposed: bool,
    /// The modules that its published checkpoints store without the decoder's prefix.
    bare: &'static [&'static str],
    /// The endings of stored tensors that are no weights, each with why it need not be read.
    buffers: &'static [(&'static str, &'static str)],
    /// Why a stored tensor, under its name in a decoder on its own, is not run and yet is kept.
    carried: fn(&str, &Settings, &Store) -> Option<&'static str>,
    /// Whether a wrapper's towers are kept too.
    carries_towers: bool,
    experts: ExpertStorage,
}

/// How transformers needs a family's experts to be stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertStorage {
    /// A module for each projection of each expert. They may be stacked too.
    Separate,
    /// `gate_up_proj: [experts, 2·inner, hidden]` and `down_proj: [experts, hidden, inner]`.
    Stacked,
    /// Those two transposed and with biases, where the outputs of gate and up take turns.
    Interleaved,
}

impl Storage {
    const PLAIN: Self = Self {
        renames: &[],
        fused: |_, _| None,
        transposed: false,
        bare: &[],
        buffers: &[],
        carried: |_, _, _| None,
        carries_towers: false,
        experts: ExpertStorage::Separate,
    };
}

/// How a model of a family is written.
enum Output {
    /// As itself, with this function stating its settings.
    Native(fn(&Settings, &mut Object)),
    /// As a family with the same arithmetic, leaving out the listed config keys.
    As(&'static Family, &'static [&'static str]),
}

impl Family {
    pub(crate) fn of(config: &Config) -> Result<&'static Self> {
        let name = stated_name(config)?;
        let known = FAMILIES.iter().find(|f| f.model_type == name || f.architecture == name);
        known.copied().ok_or_else(|| {
            let wrappers = wrapper::WRAPPERS.map(|wrapper| wrapper.model_type).join(", ");
            let names = FAMILIES.map(|family| family.model_type).join(", ") + ", " + &wrappers;
            let hint = format!(
                "this needs a built-in family, and those are {names}; `diff`, `inspect` and \
                 `convert` take any family"
            );
            Error::unsupported(format!("the model family `{name}`"), hint)
        })
    }

    pub(crate) fn settings(&self, config: &Config, store: &Store) -> Result<Settings> {
        let settings = (self.read)(config, store)?;
        generic_keys::check(config)?;
        Ok(Settings { names: self.names, ..settings })
    }

    /// Whether PyTorch replays what bloomery cannot run of this family, such as a setting that is
    /// refused. For the families up to GPT-2, that is an error.
    pub fn falls_back_to_torch(&self) -> bool {
        known_names::families().iter().all(|own| own.model_type != self.model_type)
    }

    pub fn expert_storage(&self) -> ExpertStorage {
        self.storage.experts
    }

    /// Puts the decoder's prefix before the tensors that this family is published without it.
    pub(crate) fn restore_prefix(
        &self,
        wrapper: Option<&Wrapper>,
        store: &mut Store,
    ) -> Result<()> {
        // transformers saves a wrapper's decoder on its own under the wrapper's names.
        if self.storage.carries_towers && wrapper.is_none() {
            store.replace_prefix("model.language_model.", "model.")?;
        }
        store.put_under(self.names.root(), self.storage.bare)
    }

    /// This family's name for a path made of role names.
    fn spell(&self, name: &str) -> String {
        rename(name, |segment| self.storage.renames.iter().find(|r| r.0 == segment).map(|r| r.1))
    }

    /// The reverse of [`Self::spell`].
    fn unspell(&self, name: &str) -> String {
        rename(name, |segment| self.storage.renames.iter().find(|r| r.1 == segment).map(|r| r.0))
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
                write(settings, config);
            }
            Output::As(family, dropped) => {
                config.retain(|key, _| !dropped.contains(&key.as_str()));
                family.write_config(settings, config);
            }
        }
    }
}

/// The config's `model_type`, or else its first architecture.
pub(crate) fn stated_name(config: &Config) -> Result<String> {
    let architectures = config.get::<Vec<String>>("architectures")?.unwrap_or_default();
    config.require("model_type", config.get("model_type")?.or(architectures.into_iter().next()))
}

/// Whether a whole config.json names a family, and one that is not built in.
pub(crate) fn is_unknown(config: &Object) -> bool {
    matches!(Levels::of(config, &mut Vec::new()), Err(Error::Unsupported { .. }))
}

/// The family that a whole config.json names, if it is built in.
pub fn named_by(config: &Object) -> Option<&'static Family> {
    Some(Levels::of(config, &mut Vec::new()).ok()?.naming.family)
}

/// A bias switch. Where the config is silent, the blocks that store a tensor which ends in
/// `evidence` decide. Zeros are no evidence, as AutoGPTQ stores them for every module.
fn has_bias(config: &Config, key: &str, store: &Store, evidence: &str) -> Result<bool> {
    if let Some(stated) = config.get(key)? {
        return Ok(stated);
    }
    let block_of = |name| str::rsplitn(name, 3, '.').nth(2);
    let blocks: HashSet<_> =
        store.names().filter(|name| name.ends_with(evidence)).map(block_of).collect();
    for name in store.names().filter(|name| name.ends_with(".bias")) {
        if blocks.contains(&block_of(name)) && !is_all_zeros(store, name)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn rename(name: &str, other: impl Fn(&str) -> Option<&'static str>) -> String {
    name.split('.').map(|segment| other(segment).unwrap_or(segment)).collect::<Vec<_>>().join(".")
}
