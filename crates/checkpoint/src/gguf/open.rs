//! Opens a GGUF file as a model: fills each role from the stored tensors, and accounts for them all.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde_json::json;

use super::file::File;
use super::layout::{self, ARCHITECTURES, Architecture, Layout, Slot};
use super::settings::{self, Evidence};
use super::{Type, codec, rope, vocabulary};
use crate::family::Naming;
use crate::format::{Activations, Format};
use crate::json::Object;
use crate::mapped::MappedFile;
use crate::model::Source;
use crate::tokenizer::chat::ChatTemplate;
use crate::{
    Contents, Encoding, Error, ErrorExt, FloatType, Imbalance, Ledger, Model, Module, Result, Role,
    Tensor, Tokenizer, Weight,
};

pub const ARCHITECTURE: &str = "general.architecture";

/// There is one for each pair in a head. A longer tensor stays unmatched.
const MAX_ROPE_FACTORS: usize = 1 << 16;

struct Gguf {
    file: File,
    slots: HashMap<String, Slot>,
}

pub fn open(path: &Path) -> Result<Model> {
    let file = File::open(path)?;
    let (keys, mut ledger) = (file.keys(), Ledger::default());
    let name: String = keys.required(ARCHITECTURE)?;
    let Some(&(architecture, ..)) = ARCHITECTURES.iter().find(|row| row.1 == name) else {
        let hint = format!("the architectures are {}", ARCHITECTURES.map(|row| row.1).join(", "));
        return Err(Error::unsupported(format!("the GGUF architecture `{name}`"), hint));
    };
    if keys.get::<String>("general.type")?.is_some_and(|kind| kind != "model") {
        return Err(keys.unsupported(
            "general.type",
            "pass a whole model; merge an adapter into its base first",
        ));
    }
    let evidence = evidence(&file, architecture)?;
    let (family, settings, mut config) =
        settings::read(&keys, architecture, &evidence, &file.name, &mut ledger)?;
    name_special_ids(&file, &mut config)?;

    let fused_qkv = file.info("blk.0.attn_qkv.weight").is_some();
    let layout = Layout { architecture, settings, fused_qkv };
    let mut claims = Claims {
        file: &file,
        used: evidence.rope.keys().map(|&name| name.into()).collect(),
        empty: BTreeSet::new(),
    };
    let (mut modules, mut slots) = (Vec::new(), HashMap::new());
    for role in Role::all(&layout.settings) {
        let slot = layout.slot(&role);
        let kind = claims.claim(format!("{}.weight", slot.stem), &slot.shape)?;
        let bias = role.bias.then(|| claims.claim(format!("{}.bias", slot.stem), &slot.shape[..1]));
        modules.push(Module {
            role: role.clone(),
            encoding: if role.plus_one { Encoding::Dense(FloatType::F32) } else { kind.encoding() },
            bias_type: bias.transpose()?.and_then(Type::float_type),
            activations: Activations::default(),
            stored_as: slot.stem.clone(),
            group: None,
        });
        let info = |suffix| file.info(&format!("{}.{suffix}", slot.stem));
        let weight = info("weight").map_or(0, |info| info.row_bytes() * slot.rows.len());
        let bias = info("bias").map_or(0, |info| info.kind.row_bytes(slot.biases().len()));
        ledger.bytes.insert(role.name.clone(), weight + bias);
        slots.insert(role.name, slot);
    }
    ledger.used.clone_from(&claims.used);
    claims.balance(architecture)?;
    let contents = Contents {
        folder: path.to_owned(),
        naming: Naming::of(family),
        settings: layout.settings,
        config,
        ledger,
        weight_files: file.paths.clone(),
        modules: modules.into(),
        source: std::sync::Arc::new(Gguf { file, slots }),
        held: Default::default(),
        stamps: Default::default(),
        carried: Default::default(),
    };
    Ok(Model { name: path.display().to_string(), format: Format::Gguf, contents })
}

fn evidence(file: &File, architecture: Architecture) -> Result<Evidence> {
    let has = |name: &str| file.info(name).is_some();
    let embedding = format!("{}.weight", layout::EMBEDDING);
    let missing = || {
        Error::file(
            &file.paths[0],
            format!("has no `{embedding}`"),
            "pass a file with a model's weights, not its vocabulary alone",
        )
    };
    let mut rope = rope::Factors::new();
    for &name in rope::tensors(architecture) {
        if let Some(info) =
            file.info(name).filter(|info| matches!(info.shape[..], [..=MAX_ROPE_FACTORS]))
        {
            rope.insert(
                name,
                codec::decode(info.kind, [1, info.shape[0]], file.rows(name, 0..1)?).to_f32(),
            );
        }
    }
    Ok(Evidence {
        vocab_size: file.info(&embedding).ok_or_else(missing)?.rows(),
        tied: !has(&format!("{}.weight", layout::HEAD)),
        qkv_bias: has("blk.0.attn_q.bias") || has("blk.0.attn_qkv.bias"),
        o_bias: has("blk.0.attn_output.bias"),
        mlp_bias: has("blk.0.ffn_up.bias"),
        rope,
    })
}

fn name_special_ids(file: &File, config: &mut Object) -> Result<()> {
    let keys = file.keys();
    let id = |key| keys.get::<u32>(key).map(|id| id.filter(|&id| id != u32::MAX));
    let ends = vocabulary::ENDS.into_iter().filter_map(|key| id(key).transpose());
    let ends = ends.collect::<Result<Vec<_>>>()?;
    let ends = if ends.len() > 1 { json!(ends) } else { json!(ends.first()) };
    // Null, and not absent, so that no family's default applies.
    let ids = json!({"bos_token_id": id(vocabulary::BOS)?, "eos_token_id": ends, "pad_token_id": id(vocabulary::PAD)?});
    crate::json::state(config, ids);
    Ok(())
}

/// The ledger of a GGUF file's tensors.
struct Claims<'a> {
    file: &'a File,
    used: BTreeSet<String>,
    empty: BTreeSet<String>,
}

impl Claims<'_> {
    /// The type of a tensor that a role needs. If it is not stored, [`Self::balance`] will say so.
    fn claim(&mut self, name: String, shape: &[usize]) -> Result<Type> {
        let Some(info) = self.file.info(&name) else {
            self.empty.insert(name);
            return Ok(Type::F32);
        };
        let (found, expected, hint) = if info.shape != shape {
            (
                format!("of shape {:?}", info.shape),
                format!("{shape:?}"),
                "the file's sizes and head counts do not describe its tensors; convert it again",
            )
        } else if shape.len() == 1 && info.kind.float_type().is_none() {
            (
                format!("of type {}", info.kind),
                "floats".into(),
                "norms and biases are never quantized; convert it again",
            )
        } else {
            self.used.insert(name);
            return Ok(info.kind);
        };
        Err(Error::Shape { name, file: self.file.name.clone(), found, expected, hint })
    }

    fn balance(self, architecture: Architecture) -> Result<()> {
        let unmatched = self.file.names().filter(|&name| !self.used.contains(name));
        let unmatched: Vec<_> = unmatched.map(String::from).collect();
        if unmatched.is_empty() && self.empty.is_empty() {
            return Ok(());
        }
        Err(Error::Ledger(Box::new(Imbalance {
            family: architecture.name().into(),
            unmatched,
            empty: self.empty.into_iter().collect(),
            suggestion: None,
            gguf: Some(self.file.name.clone()),
        })))
    }
}

impl Source for Gguf {
    fn open_files(&self) -> Vec<std::sync::Arc<MappedFile>> {
        self.file.open_files()
    }

    fn weight(&self, role: &str) -> Result<Weight> {
        let slot = &self.slots[role];
        let name = format!("{}.weight", slot.stem);
        let kind = self.file.info(&name).expect("claimed when opened").kind;
        let shape = [slot.rows.len(), slot.shape[slot.shape.len() - 1]];
        Ok(slot.restored(&codec::decode(kind, shape, self.file.rows(&name, slot.rows.clone())?)))
    }

    fn bias(&self, role: &str) -> Result<Option<Weight>> {
        let slot = &self.slots[role];
        let name = format!("{}.bias", slot.stem);
        let Some(info) = self.file.info(&name) else { return Ok(None) };
        let whole = codec::decode(info.kind, [info.shape[0], 1], self.file.rows(&name, 0..1)?);
        Ok(Some(slot.restored(&whole.select_rows(&[slot.biases()]))))
    }

    fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        Ok(BTreeMap::new())
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let (keys, path) = (self.file.keys(), &self.file.paths[0]);
        let Some(vocabulary) = vocabulary::read(&keys)? else { return Ok(None) };
        let chat = ChatTemplate::within(path, vocabulary::templates(&keys)?);
        Tokenizer::of(vocabulary, chat, path).map(Some)
    }
}
