//! An opened checkpoint: its settings, and where each role's weight is stored.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::config::Config;
use crate::container::{self, Spec, Store};
use crate::family::{Family, Part};
use crate::format::{self, Activations, Codec, Format, Reader, float_type_of};
use crate::json::{self, Object};
use crate::{
    Class, Dense, Encoding, Error, FloatType, Ledger, Progress, Result, Role, Scheme, Settings,
    Tensor, Tokenizer, Weight, hub,
};

/// Config keys that are known not to change the numbers.
const INERT_KEYS: [&str; 14] = [
    "_attn_implementation_autoset",
    "_name_or_path",
    "attention_dropout",
    "attn_implementation",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "pretraining_tp",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// Static scales for quantized activations, beside a Linear's weight.
const ACTIVATION_SCALES: [&str; 4] =
    ["input_scale", "input_zero_point", "output_scale", "output_zero_point"];
/// Static scales for a quantized KV cache, on an attention block.
const CACHE_SCALES: [&str; 7] =
    ["q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point"];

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

/// How to read one role's weight.
#[derive(Clone)]
struct Location {
    /// The stored module, with its whole shape.
    stored: Role,
    part: Option<Part>,
    quantized: Option<(&'static dyn Codec, Scheme)>,
    tensors: Vec<String>,
}

pub struct Model {
    /// The path or hub id that it was asked for by.
    pub name: String,
    pub folder: PathBuf,
    pub family: &'static Family,
    pub format: Format,
    pub settings: Settings,
    /// All of config.json.
    pub config: Object,
    pub ledger: Ledger,
    /// The files that the weights came from.
    pub weight_files: Vec<PathBuf>,
    store: Store,
    modules: Vec<Module>,
    locations: HashMap<String, (usize, Location)>,
    /// Activation and KV-cache scales: role names to stored names.
    scales: BTreeMap<String, String>,
}

impl Model {
    /// Opens a folder, or downloads a hub id into the standard cache and opens that.
    pub fn fetch(name: &Path, progress: &dyn Progress) -> Result<Self> {
        Ok(Self { name: name.display().to_string(), ..Self::open(&hub::resolve(name, progress)?)? })
    }

    pub fn open(folder: &Path) -> Result<Self> {
        if !folder.is_dir() {
            return Err(Error::file(
                folder,
                "is not a folder",
                "pass the folder that holds config.json",
            ));
        }
        let Some(object) = json::read_if_present(&folder.join("config.json"))? else {
            let hint = "a model folder holds config.json beside its safetensors weights";
            return Err(Error::file(folder, "has no config.json", hint));
        };
        let config = Config::new(&object, "config.json");
        let family = Family::of(&config)?;
        let mut ledger = Ledger::default();
        let (format, reader) =
            format::reader(config.section("quantization_config")?.as_ref(), &mut ledger)?;
        let (store, weight_files) = container::open_folder(folder, &mut ledger.warnings)?;
        let settings = family.settings(&config, &store)?;
        config.pass_over(&INERT_KEYS);
        ledger.unknown_keys.extend(config.unread());

        let mut model = Self {
            name: folder.display().to_string(),
            folder: folder.to_owned(),
            family,
            format,
            settings,
            config: object,
            ledger,
            weight_files,
            store,
            modules: Vec::new(),
            locations: HashMap::new(),
            scales: BTreeMap::new(),
        };
        model.fill_roles(reader.as_ref())?;
        Ok(model)
    }

    fn fill_roles(&mut self, reader: &dyn Reader) -> Result<()> {
        let is_stored = |role| {
            let prefix = self.family.spell(role) + ".weight";
            self.store.names().any(|name| name.starts_with(&prefix))
        };
        // A tied pair may be stored under either name, or under both.
        let (embedding, head) = (is_stored(Role::EMBEDDING), is_stored(Role::HEAD));
        for role in Role::all(&self.settings) {
            let holder = match role.name.as_str() {
                Role::HEAD if self.settings.tied && !head => Role::EMBEDDING,
                Role::EMBEDDING if self.settings.tied && head && !embedding => Role::HEAD,
                name => name,
            };
            let (name, part) = self.family.locate(holder, &self.settings);
            let class = match holder {
                Role::EMBEDDING => Class::Embedding,
                Role::HEAD => Class::Linear,
                _ => role.class,
            };
            let rows = part.as_ref().map_or(role.shape[0], |part| part.width);
            let stored = Role { name, class, shape: [rows, role.shape[1]], bias: role.bias };
            self.fill(role, stored, part, reader)?;
        }
        for layer in 0..self.settings.layers {
            let block = format!("model.layers.{layer}.self_attn");
            self.take_scales(&block, &self.family.spell(&block), &CACHE_SCALES);
        }
        self.ledger.balance(&self.store, self.family, &self.settings)?;

        if self.settings.tied
            && embedding
            && head
            && self.weight(Role::HEAD)? != self.weight(Role::EMBEDDING)?
        {
            self.settings.tied = false;
            let warning = "config.json ties the head to the embedding, but a different head is stored: using that";
            self.ledger.warnings.push(warning.into());
        }
        Ok(())
    }

    fn fill(
        &mut self,
        role: Role,
        stored: Role,
        part: Option<Part>,
        reader: &dyn Reader,
    ) -> Result<()> {
        let key = |suffix: &str| format!("{}.{suffix}", stored.name);
        let reading = reader.read(&stored, &self.store, &mut self.ledger)?;
        let (encoding, specs) = match reading.quantized {
            Some((codec, scheme)) => {
                let own = part.as_ref().map_or(scheme, |part| scheme.of_rows(&part.ranges));
                (Encoding::Quantized(own), codec.specs(scheme, stored.shape))
            }
            None => {
                let dtype = float_type_of(&self.store, &key("weight"));
                (
                    Encoding::Dense(dtype),
                    vec![Spec::new("weight", dtype.dtype(), stored.stored_shape())],
                )
            }
        };
        let mut tensors = Vec::new();
        for spec in specs {
            let spec = Spec { name: key(&spec.name), ..spec };
            self.ledger.claim(&self.store, &spec);
            tensors.push(spec.name);
        }
        let bias_type = role.bias.then(|| float_type_of(&self.store, &key("bias")));
        if let Some(dtype) = bias_type {
            self.ledger
                .claim(&self.store, &Spec::new(key("bias"), dtype.dtype(), &stored.shape[..1]));
        }
        if !reading.activations.is_empty() {
            self.take_scales(&role.name, &stored.name, &ACTIVATION_SCALES);
        }

        let stored_as = stored.name.clone();
        let location = Location { stored, part, quantized: reading.quantized, tensors };
        self.locations.insert(role.name.clone(), (self.modules.len(), location));
        let (activations, group) = (reading.activations, reading.group);
        self.modules.push(Module { role, encoding, bias_type, activations, stored_as, group });
        Ok(())
    }

    fn take_scales(&mut self, role: &str, stored: &str, suffixes: &[&str]) {
        for suffix in suffixes {
            let name = format!("{stored}.{suffix}");
            if self.ledger.take(&self.store, &name) {
                self.scales.insert(format!("{role}.{suffix}"), name);
            }
        }
    }

    /// Every module, in the order of use. A tied head is listed too.
    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn module(&self, role: &str) -> Option<&Module> {
        self.locations.get(role).map(|(index, _)| &self.modules[*index])
    }

    fn location(&self, role: &str) -> Result<&Location> {
        let found = self.locations.get(role).map(|(_, location)| location);
        found.ok_or_else(|| Error::tensor(role, "is not a module of this model"))
    }

    /// Reads one role's weight. Nothing is kept: it is released when the caller drops it.
    pub fn weight(&self, role: &str) -> Result<Weight> {
        let Location { stored, part, quantized, tensors } = self.location(role)?;
        let whole = match quantized {
            Some((codec, scheme)) => {
                let tensors =
                    tensors.iter().map(|name| self.store.load(name)).collect::<Result<_>>()?;
                let decoded = codec.decode(*scheme, stored.shape, tensors);
                Weight::Quantized(decoded.map_err(|problem| Error::tensor(&stored.name, problem))?)
            }
            None => self.dense(&tensors[0], stored.shape)?,
        };
        Ok(part.as_ref().map_or_else(|| whole.clone(), |part| whole.select_rows(&part.ranges)))
    }

    /// Reads one role's bias, as a column `[out, 1]`.
    pub fn bias(&self, role: &str) -> Result<Option<Weight>> {
        let Location { stored, part, .. } = self.location(role)?;
        if !stored.bias {
            return Ok(None);
        }
        let whole = self.dense(&format!("{}.bias", stored.name), [stored.shape[0], 1])?;
        Ok(Some(
            part.as_ref().map_or_else(|| whole.clone(), |part| whole.select_rows(&part.ranges)),
        ))
    }

    fn dense(&self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let data = self.store.load(name)?.data;
        Ok(Weight::Dense(Dense { shape, dtype: float_type_of(&self.store, name), data }))
    }

    /// The static activation and KV-cache scales, under role names.
    pub fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        self.scales.iter().map(|(role, name)| Ok((role.clone(), self.store.load(name)?))).collect()
    }

    /// How an engine should quantize the KV cache, as compressed-tensors states it.
    pub fn kv_cache_scheme(&self) -> Option<&Value> {
        self.config
            .get("quantization_config")?
            .get("kv_cache_scheme")
            .filter(|value| !value.is_null())
    }

    /// The float type that the model was saved in: that of its final norm.
    pub fn float_type(&self) -> FloatType {
        self.module("model.norm").map_or(FloatType::F32, |norm| norm.encoding.float_type())
    }

    /// The tokenizer, if the folder has a tokenizer.json.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        Tokenizer::open(&self.folder)
    }

    /// Every id that ends a reply, from the config and the generation config.
    pub fn eos_ids(&self) -> Result<Vec<u32>> {
        let generation = json::read_if_present(&self.folder.join("generation_config.json"))?;
        let mut ids = Vec::new();
        for (object, file) in [
            (&self.config, "config.json"),
            (&generation.unwrap_or_default(), "generation_config.json"),
        ] {
            let config = Config::new(object, file);
            match config.raw("eos_token_id") {
                Some(Value::Array(_)) => ids.extend(config.required::<Vec<u32>>("eos_token_id")?),
                _ => ids.extend(config.get::<u32>("eos_token_id")?),
            }
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }
}
