//! Where a stage lies in a model, read from its name alone.

/// The modules of a decoder or vision layer, in the order in which they finish.
const MODULES: [&str; 38] = [
    "input_layernorm",
    "norm1",
    "self_attn.wqkv",
    "self_attn.qkv_proj",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.q_norm",
    "self_attn.k_norm",
    "self_attn.q_rope",
    "self_attn.k_rope",
    "self_attn.k_cache",
    "self_attn.v_cache",
    "self_attn.o_proj",
    "self_attn",
    "attn.qkv",
    "attn.q_proj",
    "attn.k_proj",
    "attn.v_proj",
    "attn.q_norm",
    "attn.k_norm",
    "attn.proj",
    "attn",
    "ls1",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "norm2",
    "mlp.gate",
    "mlp.gate_up_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
    "mlp.fc1",
    "mlp.fc2",
    "mlp",
    "post_feedforward_layernorm",
    "ls2",
    "",
];

/// The names outside the layers, and the two stacks of layers, in order.
const OUTLINE: [&str; 17] = [
    "vision_model.patches",
    "vision_model.embeddings.patch_embedding",
    "vision_model.embeddings",
    "vision_model.encoder.layers",
    "vision_model.layernorm",
    "vision_model",
    "mlp1.0",
    "mlp1.1",
    "mlp1.2",
    "mlp1.3",
    "mlp1",
    "model.embed_tokens",
    "model.inputs_embeds",
    "model.layers",
    "model.norm",
    "model",
    "lm_head",
];

/// `model.layers.3.mlp.up_proj` is `mlp.up_proj` in layer 3 of the stack `model.layers`.
#[derive(Clone, Copy)]
pub struct InLayer<'a> {
    pub stack: &'a str,
    pub layer: usize,
    /// Empty for the layer's own output.
    pub stage: &'a str,
}

impl<'a> InLayer<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (stack, rest) = name.split_at(name.find(".layers.")? + ".layers".len());
        let (layer, stage) = rest[1..].split_once('.').unwrap_or((&rest[1..], ""));
        Some(Self { stack, layer: layer.parse().ok()?, stage })
    }
}

/// A key that sorts stages in the order of any model. `None` for a name that is not a stage.
pub fn order(name: &str) -> Option<(usize, usize, usize, bool)> {
    let (module, output) = name.strip_suffix(".input").map_or((name, true), |name| (name, false));
    // A block's input comes before the modules inside it.
    let rank = |list: &[&str], name: &str| {
        let own = list.iter().position(|&known| known == name)?;
        let inside = |known: &&str| name.is_empty() || known.starts_with(&format!("{name}."));
        Some(if output { own } else { list.iter().position(inside).unwrap_or(own) })
    };
    Some(match InLayer::of(module) {
        Some(InLayer { stack, layer, stage }) => {
            (rank(&OUTLINE, stack)?, layer, rank(&MODULES, stage)?, output)
        }
        None => (rank(&OUTLINE, module)?, 0, 0, output),
    })
}
