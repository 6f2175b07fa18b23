//! An opened checkpoint: its settings and modules, whatever container holds them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::config::Config;
use crate::family::Naming;
use crate::format::{Activations, Format, STATIC_FP8};
use crate::held::{Held, Hold};
use crate::json::{self, Object};
use crate::{
    Encoding, Error, FloatType, Ledger, Progress, Result, Role, Settings, Tensor, Tokenizer,
    Vision, Weight, hub, hugging_face, partial, record,
};

/// A filled role.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub role: Role,
    pub encoding: Encoding,
    pub bias_type: Option<FloatType>,
    pub activations: Activations,
    /// The module that holds it in the checkpoint.
    pub stored_as: String,
    /// Its compressed-tensors config group.
    pub group: Option<String>,
}

/// Reads a checkpoint's contents on demand. Roles are those of the model's modules.
pub(crate) trait Source: Send + Sync {
    fn weight(&self, role: &str) -> Result<Weight>;
    fn bias(&self, role: &str) -> Result<Option<Weight>>;
    fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>>;
    fn tokenizer(&self) -> Result<Option<Tokenizer>>;

    fn zero_points(&self, _role: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

/// The modules in the order of use, with an index by role name.
pub(crate) struct Modules {
    list: Vec<Module>,
    index: HashMap<String, usize>,
}

impl From<Vec<Module>> for Modules {
    fn from(list: Vec<Module>) -> Self {
        Self { index: list.iter().map(|module| module.role.name.clone()).zip(0..).collect(), list }
    }
}

pub struct Model {
    /// The path or hub id that it was asked for by.
    pub name: String,
    /// Its folder, or its GGUF file.
    #[doc(hidden)]
    pub folder: PathBuf,
    #[doc(hidden)]
    pub naming: Naming,
    pub format: Format,
    #[doc(hidden)]
    pub settings: Settings,
    /// The decoder's config: config.json, or the inner level of a multimodal one.
    #[doc(hidden)]
    pub config: Object,
    #[doc(hidden)]
    pub ledger: Ledger,
    /// The files that the weights came from.
    #[doc(hidden)]
    pub weight_files: Vec<PathBuf>,
    pub(crate) modules: Modules,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) held: Held,
}

impl Model {
    /// Opens a folder or a GGUF file, or downloads a hub id into the standard cache and opens that.
    pub fn fetch(name: &Path, progress: &dyn Progress) -> Result<Self> {
        let path = hub::resolve(name, progress)?;
        partial::refuse_unfinished(&path)?;
        Ok(Self { name: name.display().to_string(), ..Self::open(&path)? })
    }

    /// Opens a folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        record::refuse_newer(path)?;
        let open = if path.is_file() { crate::gguf::open } else { hugging_face::open };
        open(path).map_err(|error| error.within(path))
    }

    /// The same weights under other settings, which must call for the same roles.
    #[doc(hidden)]
    pub fn with_settings(&self, settings: Settings) -> Self {
        let kept = |module: &&Module| settings.vision.is_some() || !Vision::owns(&module.role.name);
        Self {
            name: self.name.clone(),
            folder: self.folder.clone(),
            config: self.config.clone(),
            ledger: Ledger::default(),
            weight_files: self.weight_files.clone(),
            modules: self.modules().iter().filter(kept).cloned().collect::<Vec<_>>().into(),
            source: self.source.clone(),
            held: Held::default(),
            settings,
            ..*self
        }
    }

    /// The decoder alone, without a vision tower.
    pub fn into_text_only(mut self) -> Self {
        let (tower, decoder): (Vec<_>, Vec<_>) =
            self.modules.list.into_iter().partition(|module| Vision::owns(&module.role.name));
        for module in tower {
            self.ledger.ignore(module.stored_as, "only the text decoder was asked for");
        }
        self.settings.vision = None;
        Self { modules: decoder.into(), ..self }
    }

    /// Every module, in the order of use. A tied head is listed too.
    #[doc(hidden)]
    pub fn modules(&self) -> &[Module] {
        &self.modules.list
    }

    #[doc(hidden)]
    pub fn module(&self, role: &str) -> Option<&Module> {
        self.modules.index.get(role).map(|&index| &self.modules.list[index])
    }

    fn check_role(&self, role: &str) -> Result<()> {
        self.module(role)
            .map(drop)
            .ok_or_else(|| Error::tensor(role, "is not a module of this model"))
    }

    /// Reads one role's weight. Unless it is [held](Self::hold), it is released when the caller
    /// drops it.
    #[doc(hidden)]
    pub fn weight(&self, role: &str) -> Result<Weight> {
        self.check_role(role)?;
        let read = || self.source.weight(role).map_err(|error| error.within(&self.folder));
        self.held.get_or_read(role, read)
    }

    /// While the result lives, all who ask for the weight of `role` share one read of it.
    #[doc(hidden)]
    pub fn hold<'a>(&'a self, role: &'a str) -> Hold<'a> {
        self.held.hold(role)
    }

    /// One role's zero points in any order, if they can be read without its codes.
    #[doc(hidden)]
    pub fn zero_points(&self, role: &str) -> Result<Option<Vec<u8>>> {
        self.check_role(role).and_then(|()| self.source.zero_points(role))
    }

    /// Reads one role's bias, as a column `[out, 1]`.
    #[doc(hidden)]
    pub fn bias(&self, role: &str) -> Result<Option<Weight>> {
        self.check_role(role).and_then(|()| self.source.bias(role))
    }

    /// The static activation and KV-cache scales, under role names.
    #[doc(hidden)]
    pub fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut scales = self.source.activation_scales()?;
        scales.retain(|name, _| self.settings.vision.is_some() || !Vision::owns(name));
        Ok(scales)
    }

    /// How an engine should quantize the KV cache, as compressed-tensors states it.
    #[doc(hidden)]
    pub fn kv_cache_scheme(&self) -> Option<&Value> {
        let block = self.config.get("quantization_config")?;
        let stated = |key| block.get(key).filter(|value| !value.is_null() && *value != "none");
        match self.format {
            Format::CompressedTensors => stated("kv_cache_scheme"),
            _ => stated("kv_cache_scheme").or(stated("kv_cache_quant_algo")).map(|_| &*STATIC_FP8),
        }
    }

    #[doc(hidden)]
    pub fn is_quantized(&self) -> bool {
        self.modules().iter().any(|module| module.encoding.scheme().is_some())
    }

    /// The float type that the model was saved in: that of its final norm.
    #[doc(hidden)]
    pub fn float_type(&self) -> FloatType {
        self.module("model.norm").map_or(FloatType::F32, |norm| norm.encoding.float_type())
    }

    /// The tokenizer, if the checkpoint has one.
    #[doc(hidden)]
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        self.source.tokenizer()
    }

    /// Every id that ends a reply, from the config, the generation config and its `tokenizer`.
    #[doc(hidden)]
    pub fn stop_ids(&self, tokenizer: Option<&Tokenizer>) -> Result<BTreeSet<u32>> {
        let stated = self.stated_ids("eos_token_id")?.into_iter().flatten();
        Ok(stated.chain(tokenizer.and_then(Tokenizer::eos_id)).collect())
    }

    /// The id or ids under `key` in the config, and in the generation config.
    #[doc(hidden)]
    pub fn stated_ids(&self, key: &str) -> Result<[Vec<u32>; 2]> {
        let generation = json::read_if_present(&self.folder.join("generation_config.json"))?;
        let read = |object, file| {
            let config = Config::new(object, file);
            match config.raw(key) {
                Some(Value::Array(_)) => config.required(key),
                _ => Ok(Vec::from_iter(config.get::<u32>(key)?)),
            }
        };
        let generation = generation.unwrap_or_default();
        Ok([read(&self.config, "config.json")?, read(&generation, "generation_config.json")?])
    }
}
