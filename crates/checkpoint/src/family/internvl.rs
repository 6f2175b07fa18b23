//! InternVL, in its authors' `internvl_chat` layout, whose names are the role names, and in the
//! `internvl` layout of transformers, which is the one written.

use std::path::Path;

use serde_json::{Value, json};

use super::Part;
use super::wrapper::{Tower, Wrapper};
use crate::architecture::settings::MAX_LAYERS;
use crate::config::Config;
use crate::json::{self, Object};
use crate::{Activation, Error, Layer, Result, StageKind, Tiling, Tokenizer, Vision};

const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
/// What transformers gives the norms of q and k, whatever the config says.
const NATIVE_QK_EPS: f64 = 1e-6;
/// Real models stop at 40.
const MAX_TILES: usize = 256;

pub static CHAT: Wrapper =
    Wrapper { model_type: "internvl_chat", decoder: "internlm2", tower: Tower::Chat };
pub static NATIVE: Wrapper =
    Wrapper { model_type: "internvl", decoder: "qwen2", tower: Tower::Native };

/// Role names, then those of transformers. Each applies at most once, in this order.
const RENAMES: [(&str, &str); 16] = [
    ("mlp1.0", "mlp1.layer_norm"),
    ("mlp1.1", "mlp1.linear_1"),
    ("mlp1.2", "mlp1.act"),
    ("mlp1.3", "mlp1.linear_2"),
    ("mlp1", "multi_modal_projector"),
    ("vision_model", "vision_tower"),
    ("class_embedding", "cls_token"),
    ("patch_embedding", "patch_embeddings.projection"),
    ("position_embedding", "position_embeddings"),
    ("encoder.layers", "encoder.layer"),
    ("attn.proj", "attn.projection_layer"),
    ("attn", "attention"),
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("ls1", "lambda_1"),
    ("ls2", "lambda_2"),
];

fn rename<'a>(name: &str, renames: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let renamed = renames.fold(format!(".{name}."), |name, (from, to)| {
        name.replacen(&format!(".{from}."), &format!(".{to}."), 1)
    });
    renamed.trim_matches('.').to_owned()
}

pub fn native_name(role: &str) -> String {
    rename(role, RENAMES.into_iter())
}

/// The role-style name of a tower's or projector's module in either layout.
pub fn role_name(name: &str) -> Option<String> {
    let name = rename(
        name.strip_prefix("model.").unwrap_or(name),
        RENAMES.iter().rev().map(|&(role, own)| (own, role)),
    );
    Vision::owns(&name).then_some(name)
}

/// `qkv` holds all of q, then k, then v. Unlike InternLM2's, it is not interleaved.
pub fn qkv(kind: StageKind, layer: &Layer) -> Option<Part> {
    Part::of_qkv("qkv", kind, layer)
}

/// A small tower with every stage that one can have.
pub(super) fn example() -> Vision {
    let (activation, size) = (Activation::Gelu, 2);
    Vision {
        hidden_size: 1,
        intermediate_size: 1,
        layers: 1,
        used_layers: 1,
        heads: 1,
        patch_size: 1,
        image_size: size,
        rms_norm: false,
        eps: NATIVE_QK_EPS,
        qkv_bias: true,
        qk_norm_eps: Some(NATIVE_QK_EPS),
        final_norm: true,
        activation,
        projector_activation: activation,
        merge: size,
        column_major: false,
        image_token: Some(0),
        tiling: Tiling {
            size,
            min_tiles: 1,
            max_tiles: 1,
            thumbnail: false,
            mean: IMAGENET_MEAN,
            std: IMAGENET_STD,
        },
    }
}

/// Reads either layout. They share most keys of `vision_config`.
pub(crate) fn read(
    config: &Config,
    tower: Tower,
    folder: &Path,
    decoder: &str,
    unknown: &mut Vec<String>,
) -> Result<Vision> {
    let own = config.require("vision_config", config.section("vision_config")?)?;
    let chat = tower == Tower::Chat;
    let either = |of_chat: usize, of_native: usize| if chat { of_chat } else { of_native };
    let flag = |key, default: bool| own.get(key).map(|value| value.unwrap_or(default));
    let side = |key, default| match own.raw(key).and_then(Value::as_array).map(Vec::as_slice) {
        Some([a, b]) if a == b => {
            own.require(key, a.as_u64().filter(|n| (1..=1 << 14).contains(n))).map(|n| n as usize)
        }
        Some(_) => Err(own.unsupported(key, "tiles and patches must be square")),
        None => own.at_most(key, default, 1 << 14),
    };
    let layers = own.at_most("num_hidden_layers", either(48, 24), MAX_LAYERS)?;
    let selector = if chat { "select_layer" } else { "vision_feature_layer" };
    let selected = config.get::<i32>(selector)?.unwrap_or(-1);
    let used_layers =
        usize::try_from(if selected < 0 { layers as i32 + 1 + selected } else { selected });
    let used_layers = used_layers.ok().filter(|&used| used <= layers);
    let eps = own.positive("layer_norm_eps")?.unwrap_or(1e-6);
    let (image_size, patch_size) = (side("image_size", either(224, 448))?, side("patch_size", 14)?);
    let merge = 1.0 / config.positive("downsample_ratio")?.unwrap_or(0.5);

    let vision = Vision {
        hidden_size: own.size("hidden_size")?.unwrap_or(either(3200, 1024)),
        intermediate_size: own.size("intermediate_size")?.unwrap_or(either(12_800, 4096)),
        layers,
        used_layers: used_layers
            .ok_or_else(|| config.error(selector, format!("is outside the {layers} layers")))?,
        heads: own.size("num_attention_heads")?.unwrap_or(either(25, 16)),
        patch_size,
        image_size,
        rms_norm: match own.get::<String>("norm_type")?.as_deref() {
            None => chat,
            Some("rms_norm") => true,
            Some("layer_norm") => false,
            Some(_) => {
                return Err(own.unsupported("norm_type", "the types are layer_norm and rms_norm"));
            }
        },
        eps,
        qkv_bias: flag(if chat { "qkv_bias" } else { "attention_bias" }, false)?,
        qk_norm_eps: if chat {
            flag("qk_normalization", true)?.then_some(eps)
        } else {
            flag("use_qk_norm", false)?.then_some(NATIVE_QK_EPS)
        },
        final_norm: !chat && !flag("use_mean_pooling", true)?,
        activation: Activation::read(&own, "hidden_act", Activation::Gelu)?,
        projector_activation: Activation::read(config, "projector_hidden_act", Activation::Gelu)?,
        merge: merge as usize,
        column_major: chat
            && config.get::<String>("ps_version")?.is_none_or(|version| version == "v1"),
        image_token: match chat {
            true => Tokenizer::open(folder, decoder)?
                .and_then(|tokenizer| tokenizer.token_id(Vision::CONTEXT)),
            false => Some(config.get("image_token_id")?.unwrap_or(151_667)),
        },
        tiling: if chat {
            chat_tiling(config, image_size)?
        } else {
            native_tiling(folder, image_size)?
        },
    };

    if vision.final_norm && selected != -1 {
        return Err(config.unsupported(selector, "with `use_mean_pooling: false`, only -1 is"));
    }
    if !vision.hidden_size.is_multiple_of(vision.heads) {
        return Err(own.error("num_attention_heads", "does not divide `hidden_size`"));
    }
    if merge.fract() != 0.0
        || vision.grid() == 0
        || image_size < patch_size
        || !vision.grid().is_multiple_of(vision.merge)
    {
        return Err(config.error(
            "downsample_ratio",
            format!("does not fit a grid of {} patches", vision.grid()),
        ));
    }
    let required = [
        (&own, "num_channels", json!(3)),
        (&own, "use_absolute_position_embeddings", json!(true)),
        (config, "vision_feature_select_strategy", json!("default")),
        (config, "pad2square", json!(false)),
    ];
    if let Some((config, key, value)) =
        required.iter().find(|(config, key, value)| config.raw(key).is_some_and(|v| v != value))
    {
        return Err(config.unsupported(key, format!("only {value} is")));
    }
    config.pass_over(&[
        "image_seq_length",
        "template",
        "system_message",
        "use_backbone_lora",
        "use_llm_lora",
    ]);
    own.pass_over(&[
        "model_type",
        "architectures",
        "use_flash_attn",
        "use_mask_token",
        "layer_scale_init_value",
    ]);
    unknown.extend(own.unknown());
    Ok(vision)
}

fn chat_tiling(config: &Config, image_size: usize) -> Result<Tiling> {
    let dynamic = config.get("dynamic_image_size")?.unwrap_or(false);
    let (min, max) = (
        config.at_most("min_dynamic_patch", 1, MAX_TILES)?,
        config.at_most("max_dynamic_patch", 6, MAX_TILES)?,
    );
    Ok(Tiling {
        size: config.at_most("force_image_size", image_size, 1 << 14)?,
        min_tiles: if dynamic { min.min(max) } else { 1 },
        max_tiles: if dynamic { max } else { 1 },
        // Where there is one tile a thumbnail is never added, so the two layouts agree.
        thumbnail: config.get("use_thumbnail")?.unwrap_or(false) || !dynamic || max == 1,
        mean: IMAGENET_MEAN,
        std: IMAGENET_STD,
    })
}

/// Positions are interpolated for tiles of another size, up to this many times the trained side.
const MAX_TILE_GROWTH: usize = 4;

fn native_tiling(folder: &Path, image_size: usize) -> Result<Tiling> {
    let nested = json::read_if_present(&folder.join("processor_config.json"))?;
    let (object, file) =
        match nested.as_ref().and_then(|all| all.get("image_processor")?.as_object()) {
            Some(object) => (object.clone(), "processor_config.json"),
            None => (
                json::read_if_present(&folder.join("preprocessor_config.json"))?
                    .unwrap_or_default(),
                "preprocessor_config.json",
            ),
        };
    let config = Config::new(&object, file);
    let (min, max) = (
        config.at_most("min_patches", 1, MAX_TILES)?,
        config.at_most("max_patches", 12, MAX_TILES)?,
    );
    let mut size = image_size;
    if let Some(sides) = config.section("size")? {
        size = sides.at_most("height", image_size, MAX_TILE_GROWTH * image_size)?;
        if sides.size("width")?.is_some_and(|width| width != size) {
            return Err(config.unsupported("size", "tiles are square"));
        }
    }
    Ok(Tiling {
        size,
        min_tiles: min.min(max),
        max_tiles: max,
        thumbnail: config.get("use_thumbnail")?.unwrap_or(true),
        mean: config.get("image_mean")?.unwrap_or(IMAGENET_MEAN),
        std: config.get("image_std")?.unwrap_or(IMAGENET_STD),
    })
}

/// The config of the `internvl` layout around the decoder's `text` config.
pub(crate) fn write(vision: &Vision, text: Object) -> Result<Object> {
    let refuse = |what: &str| {
        Error::unsupported(
            format!("writing an InternVL {what}"),
            "`--text-only` extracts the decoder",
        )
    };
    if vision.column_major {
        return Err(refuse("with `ps_version: v1`, whose token order transformers lacks,"));
    }
    if vision.qk_norm_eps.is_some_and(|eps| eps != NATIVE_QK_EPS) {
        return Err(refuse("whose q and k norms have an epsilon other than transformers' 1e-6"));
    }
    let image_token = vision
        .image_token
        .ok_or_else(|| refuse("with no tokenizer to give the id of `<IMG_CONTEXT>`"))?;
    let mut config = Object::new();
    json::state(
        &mut config,
        json!({
            "architectures": ["InternVLForConditionalGeneration"],
            "model_type": NATIVE.model_type,
            "downsample_ratio": 1.0 / vision.merge as f64,
            "image_seq_length": vision.tokens_per_tile(),
            "image_token_id": image_token,
            "projector_hidden_act": vision.projector_activation.name(),
            "vision_feature_layer": vision.used_layers as i64 - vision.layers as i64 - 1,
            "vision_feature_select_strategy": "default",
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": {
                "model_type": "internvl_vision",
                "hidden_size": vision.hidden_size,
                "intermediate_size": vision.intermediate_size,
                "num_hidden_layers": vision.layers,
                "num_attention_heads": vision.heads,
                "num_channels": 3,
                "image_size": [vision.image_size, vision.image_size],
                "patch_size": [vision.patch_size, vision.patch_size],
                "hidden_act": vision.activation.name(),
                "norm_type": if vision.rms_norm { "rms_norm" } else { "layer_norm" },
                "layer_norm_eps": vision.eps,
                "attention_bias": vision.qkv_bias,
                "use_qk_norm": vision.qk_norm_eps.is_some(),
                "use_absolute_position_embeddings": true,
                "use_mask_token": false,
                "use_mean_pooling": !vision.final_norm,
            },
        }),
    );
    Ok(config)
}
