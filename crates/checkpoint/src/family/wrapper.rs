//! Multimodal models, which nest a decoder's settings and prefix its tensors.

use serde_json::Value;

use super::{Family, Part, carried, internvl};
use crate::config::Config;
use crate::container::Store;
use crate::json::Object;
use crate::{Result, Role, Settings, Vision};

pub(super) static WRAPPERS: [&Wrapper; 7] = [
    &internvl::CHAT,
    &internvl::NATIVE,
    &Wrapper::around("gemma3", "gemma3_text"),
    &Wrapper::around("mistral3", "mistral"),
    &Wrapper::around("qwen3_5", "qwen3_5_text"),
    &Wrapper::around("qwen3_5_moe", "qwen3_5_moe_text"),
    &Wrapper::around("gemma4", "gemma4_text"),
];

/// Keys that name the wrapper at one level and the decoder at the other.
const LEVEL_KEYS: [&str; 6] = [
    "model_type",
    "architectures",
    "auto_map",
    "_name_or_path",
    "transformers_version",
    "initializer_range",
];
/// Keys of the outer level that a decoder on its own still needs.
const INHERITED_KEYS: [&str; 4] =
    ["bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"];

pub struct Wrapper {
    pub model_type: &'static str,
    /// The decoder's `model_type` where its config has none.
    pub(super) decoder: &'static str,
    pub(crate) tower: Tower,
}

impl Wrapper {
    /// One whose towers are not run.
    const fn around(model_type: &'static str, decoder: &'static str) -> Self {
        Self { model_type, decoder, tower: Tower::Ignored }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tower {
    Ignored,
    Chat,
    Native,
}

/// How a checkpoint names its modules.
#[derive(Clone, Copy)]
pub struct Naming {
    pub family: &'static Family,
    pub wrapper: Option<&'static Wrapper>,
    /// Whether names are those of transformers' modules (`model.language_model.layers`), and not
    /// those it saves (`language_model.model.layers`).
    in_memory: bool,
    /// Whether the decoder is written without its wrapper.
    pub(crate) text_only: bool,
}

/// A config.json with its levels taken apart.
pub(crate) struct Levels {
    pub naming: Naming,
    /// Both levels in one, the inner winning.
    pub merged: Object,
    /// What the decoder's config would be on its own.
    pub decoder: Object,
}

impl Levels {
    pub fn of(outer: &Object, warnings: &mut Vec<String>) -> Result<Self> {
        let config = Config::new(outer, "config.json");
        let model_type = config.get::<String>("model_type")?;
        let wrapper =
            WRAPPERS.into_iter().find(|wrapper| Some(wrapper.model_type) == model_type.as_deref());
        let nested = ["text_config", "llm_config"]
            .into_iter()
            .find_map(|key| Some((key, outer.get(key)?.as_object()?)));
        let mut merged = outer.clone();
        if let Some(wrapper) = wrapper {
            merged.retain(|key, _| !LEVEL_KEYS.contains(&key.as_str()));
            merged.insert("model_type".into(), wrapper.decoder.into());
        } else if nested.is_some() {
            // An unknown wrapper may change the numbers, so it is refused by its own name.
            Family::of(&config)?;
        }
        let (level, inner) =
            nested.map_or(("", Object::new()), |(level, inner)| (level, inner.clone()));
        merged.shift_remove(level);
        if inner.contains_key("architectures") && !inner.contains_key("model_type") {
            merged.shift_remove("model_type");
        }
        for (key, value) in &inner {
            match merged.get(key).filter(|outer| !outer.is_null()) {
                Some(_) if value.is_null() => continue,
                // A wrapper that ties stores no head, whatever its decoder's config says.
                Some(Value::Bool(true)) if key == "tie_word_embeddings" => continue,
                Some(outer) if outer != value && !LEVEL_KEYS.contains(&key.as_str()) => {
                    warnings.push(format!("`{key}` is {outer} in config.json but {value} in its `{level}`: using the inner"));
                }
                _ => {}
            }
            merged.insert(key.clone(), value.clone());
        }
        if model_type.as_deref() == Some(internvl::CHAT.model_type) {
            // Its code takes the decoder from `architectures`, and never ties the head.
            merged.insert("tie_word_embeddings".into(), Value::Bool(false));
            if merged.contains_key("architectures") {
                merged.shift_remove("model_type");
            }
        }
        let family = Family::of(&Config::new(&merged, "config.json"))?;
        let mut decoder = merged.clone();
        decoder.retain(|key, _| {
            wrapper.is_none() || inner.contains_key(key) || INHERITED_KEYS.contains(&key.as_str())
        });
        Ok(Self { naming: Naming { wrapper, ..Naming::of(family) }, merged, decoder })
    }
}

impl Naming {
    /// A decoder on its own.
    pub fn of(family: &'static Family) -> Self {
        Self { family, wrapper: None, in_memory: false, text_only: false }
    }

    pub fn model_type(&self) -> &'static str {
        self.wrapper.map_or(self.family.model_type, |wrapper| wrapper.model_type)
    }

    /// With the spelling of the wrapper's prefix that `store` has.
    pub(crate) fn in_store(self, store: &Store) -> Self {
        Self {
            in_memory: store.names().any(|name| name.starts_with("model.language_model.")),
            ..self
        }
    }

    /// The names that transformers gives these modules once they are loaded.
    pub fn loaded(self) -> Self {
        Self { in_memory: true, ..self }
    }

    /// The naming that a model with `settings` is written in.
    pub fn written(self, settings: &Settings) -> Self {
        if self.carries_towers() && !self.text_only {
            return self;
        }
        Self {
            wrapper: settings.vision.as_ref().map(|_| &internvl::NATIVE),
            ..Self::of(self.family.written_as())
        }
    }

    /// The stored name for a path made of role names.
    pub fn spell(&self, name: &str) -> String {
        let Some(wrapper) = self.wrapper else { return self.family.spell(name) };
        if Vision::owns(name) {
            let name = if wrapper.tower == Tower::Native {
                internvl::native_name(name)
            } else {
                name.into()
            };
            return if self.in_memory { format!("model.{name}") } else { name };
        }
        let name = self.family.spell(name);
        match (self.in_memory, name.strip_prefix("model.")) {
            (false, _) => format!("language_model.{name}"),
            (true, Some(inner)) => format!("model.language_model.{inner}"),
            (true, None) => name,
        }
    }

    /// The stored module that holds `role`, and the role's part of it if it is fused.
    pub fn locate(&self, role: &Role, settings: &Settings) -> (Role, Option<Part>) {
        let fused = match role.place.in_tower {
            true if self.wrapper.is_some_and(|wrapper| wrapper.tower == Tower::Chat) => {
                internvl::qkv
            }
            true => |_, _: &_| None,
            false => self.family.storage.fused,
        };
        let part = settings.layer_at(role.place).and_then(|layer| fused(role.kind(), &layer));
        let stored = match &part {
            Some(part) => {
                let (name, shape) =
                    (self.spell(&part.beside(&role.name)), [part.width, role.shape[1]]);
                Role { name, shape, stored_shape: shape.into(), ..role.clone() }
            }
            None => Role { name: self.spell(&role.name), ..role.clone() },
        };
        let transposed = self.family.storage.transposed && role.is_projection();
        (if transposed { stored.into_transposed() } else { stored }, part)
    }

    /// Whether it is a wrapper whose towers a conversion keeps, though they are not run.
    pub fn carries_towers(&self) -> bool {
        self.wrapper.is_some_and(|wrapper| wrapper.tower == Tower::Ignored)
            && self.family.storage.carries_towers
    }

    /// The rule by which the stored tensor `name` is not run, and yet is kept, if there is one.
    pub(crate) fn carries(
        &self,
        name: &str,
        settings: &Settings,
        store: &Store,
    ) -> Option<&'static str> {
        let own = |name: &str| (self.family.storage.carried)(name, settings, store);
        if !self.carries_towers() {
            return own(name);
        }
        match name.strip_prefix(&self.spell("model.")) {
            Some(inner) => own(&format!("model.{inner}")),
            None if name.starts_with(&self.spell(Role::HEAD)) => None,
            None => own(name).or(Some(carried::TOWER)),
        }
    }

    /// The rule by which the stored tensor `name` need not be read, if there is one.
    pub(crate) fn ignores(&self, name: &str) -> Option<&'static str> {
        let tower = self.wrapper.is_some_and(|wrapper| wrapper.tower == Tower::Ignored)
            && internvl::role_name(name).is_some();
        let buffer = self.family.storage.buffers.iter().find(|(ending, _)| name.ends_with(ending));
        tower
            .then_some("only the text decoder of this family is read")
            .or(buffer.map(|found| found.1))
    }

    /// Turns the source's decoder config into the whole config of the output, keeping the keys
    /// that it does not know.
    pub fn write_config(&self, settings: &Settings, mut decoder: Object) -> Result<Object> {
        self.family.write_config(settings, &mut decoder);
        let Some(vision) = &settings.vision else { return Ok(decoder) };
        let quantization = decoder.shift_remove("quantization_config");
        let mut config = internvl::write(vision, decoder)?;
        config.extend(quantization.map(|block| ("quantization_config".into(), block)));
        Ok(config)
    }
}
