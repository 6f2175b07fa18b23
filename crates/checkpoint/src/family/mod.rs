//! Model families. Each reads its config into blocks, and says where each role is stored.

mod canonical;
mod fused;
mod gemma3;
mod generic_keys;
mod gpt2;
mod internlm2;
pub(crate) mod internvl;
pub mod known_names;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod shared_keys;
pub(crate) mod windows;
mod wrapper;

use std::collections::HashSet;

use serde_json::json;

use crate::config::Config;
use crate::container::Store;
use crate::format::is_all_zeros;
use crate::json::Object;
use crate::{Error, Names, Result, Router, Settings};

pub use canonical::{canonical_name, canonical_parent};
use fused::Fusing;
pub use fused::{Part, fused_parts};
pub(crate) use wrapper::{Levels, Tower};
pub use wrapper::{Naming, Wrapper};

/// Far more experts, over all layers, than any real model has.
const MAX_EXPERTS: usize = 1 << 17;

pub(crate) static FAMILIES: [&Family; 10] = [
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
}

impl Storage {
    const PLAIN: Self =
        Self { renames: &[], fused: |_, _| None, transposed: false, bare: &[], buffers: &[] };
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
        generic_keys::check(config)?;
        Ok(Settings { names: self.names, ..(self.read)(config, store)? })
    }

    /// Puts the decoder's prefix before the tensors that this family is published without it.
    pub(crate) fn restore_prefix(&self, store: &mut Store) -> Result<()> {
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

/// `default` has the family's number of experts, and how many each token takes.
fn read_router(config: &Config, layers: usize, default: Router) -> Result<Router> {
    config.pass_over(&["num_experts", "num_local_experts"]);
    let key = if config.raw("num_experts").is_some() { "num_experts" } else { "num_local_experts" };
    let experts = config.at_most(key, default.experts, MAX_EXPERTS / layers)?;
    let top_k = config.at_most("num_experts_per_tok", default.top_k, experts)?;
    Ok(Router { experts, top_k, ..default })
}

fn rename(name: &str, other: impl Fn(&str) -> Option<&'static str>) -> String {
    name.split('.').map(|segment| other(segment).unwrap_or(segment)).collect::<Vec<_>>().join(".")
}
