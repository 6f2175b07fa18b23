//! When to cut stacked experts into the Linear modules that engines load quantized experts as.

use bloomery_checkpoint::Format;
use bloomery_checkpoint::internal::generic::{Classes, Matrices, Stack, holds_experts};
use bloomery_checkpoint::internal::{Generic, some_of};

use super::choose;
use crate::{Engine, Options, Result};

/// The families for which transformers 5.21 stacks `experts.E.gate_proj` and so on as it loads
/// them, from its `conversion_mapping.py`.
const RESTACKED: &str = "afmoe axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_ocr2 deepseek_v2 \
    deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite \
    glm4v_moe glm5_next glm5_next_text glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k25 kolibri1 \
    laguna longcat_flash mellum mimo_v2_flash olmoe qwen2_moe qwen3_5_moe qwen3_5_moe_text \
    qwen3_next qwen3_omni_moe qwen4_exp qwen4_exp_text solar_open";

/// Whether transformers gives each expert modules of its own once the model has a
/// compressed-tensors config, even if the experts are floats.
pub fn are_always_split(model_type: &str) -> bool {
    model_type.starts_with("llama4")
}

pub fn are_restacked(model_type: &str) -> bool {
    RESTACKED.split(' ').any(|known| known == model_type)
}

/// Whether transformers loads this family's experts one matrix at a time.
pub fn are_loaded(model_type: &str) -> bool {
    are_always_split(model_type) || are_restacked(model_type)
}

/// Whether the output's loader takes them so. vLLM does in every family.
pub fn are_taken(source: &Generic, options: &Options) -> bool {
    are_loaded(&source.model_type) || options.engine == Some(Engine::Vllm)
}

/// Those that are quantized, or are to be.
pub fn to_split<'a>(
    source: &'a Generic,
    classes: Option<&'a Classes>,
    options: &Options,
) -> Result<Vec<Stack<'a>>> {
    if options.to == Some(Format::Dense) {
        return Ok(Vec::new());
    }
    let mut stacks = Stack::all(source);
    let mut chosen = Vec::new();
    if options.quantize.is_some() && !stacks.is_empty() {
        if are_always_split(&source.model_type) {
            return Ok(stacks);
        }
        let all = Matrices::new(source, classes, &stacks);
        let modules = all.modules().iter().zip(choose(&all, options, &mut Vec::new())?);
        chosen.extend(modules.filter(|found| found.1).map(|found| found.0.stored_as.clone()));
        chosen.dedup();
    }
    let is_of = |stack: &Stack, name: &str| name.rsplit_once('.').unzip().0 == Some(stack.name);
    stacks.retain(|stack| stack.is_quantized() || chosen.iter().any(|name| is_of(stack, name)));
    Ok(stacks)
}

/// Says so if stacked experts stay in floats, though the user has not asked for that.
pub fn warning(source: &Matrices, options: &Options) -> Option<String> {
    let generic = source.generic;
    let has_layout = !Stack::all(generic).is_empty();
    let by_default = options.targets.is_empty() || options.targets.iter().any(|t| t == "Linear");
    let left: Vec<_> = source.others.iter().filter(|entry| holds_experts(entry)).collect();
    if options.quantize.is_none() || !by_default || (has_layout && are_taken(generic, options)) {
        return None;
    }
    let part: usize = left.iter().map(|entry| entry.bytes).sum();
    let whole: usize = generic.entries().iter().map(|entry| entry.bytes).sum();
    let why = match has_layout {
        true => {
            "transformers 5.21 loads no quantized ones in this family; `--for vllm` quantizes them"
        }
        false => "bloomery knows no quantized form of this layout",
    };
    let names: Vec<_> = left.iter().map(|entry| &entry.name).collect();
    (part > 0).then(|| {
        let (share, names) = (100 * part / whole, some_of(&names, 1));
        format!("the stacked experts, {share}% of the source, stay in floats ({names}): {why}")
    })
}
