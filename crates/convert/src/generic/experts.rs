//! When to cut stacked experts into the Linear modules that engines load quantized experts as.

use bloomery_checkpoint::internal::generic::{Classes, Matrices, Stack, holds_experts};
use bloomery_checkpoint::internal::{Generic, some_of};

use super::choose;
use crate::{Options, Result};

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

/// Whether transformers loads this family's experts one matrix at a time.
pub fn are_loaded(source: &Generic) -> bool {
    let model_type = source.model_type.as_str();
    are_always_split(model_type) || RESTACKED.split(' ').any(|known| known == model_type)
}

/// Those that are quantized, or are to be.
pub fn to_split<'a>(
    source: &'a Generic,
    classes: Option<&'a Classes>,
    options: &Options,
) -> Result<Vec<Stack<'a>>> {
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

/// What the user may not expect to have become of the stacked experts.
pub fn warnings(source: &Matrices, options: &Options) -> Vec<String> {
    let (generic, mut warnings) = (source.generic, Vec::new());
    let model_type = &generic.model_type;
    if !are_loaded(generic) && source.modules().iter().any(|module| source.is_stacked(module)) {
        warnings.push(format!(
            "each expert is written as Linear modules of its own, which transformers 5.21 does not \
             load for `{model_type}`"
        ));
    }
    let left: Vec<_> = source.others.iter().filter(|entry| holds_experts(entry)).collect();
    let by_default = options.targets.is_empty() || options.targets.iter().any(|t| t == "Linear");
    if options.quantize.is_some() && by_default && !left.is_empty() && !are_loaded(generic) {
        let names: Vec<_> = left.iter().map(|entry| &entry.name).collect();
        let [part, whole] = [left.iter().map(|entry| entry.bytes).sum::<usize>(), {
            generic.entries().iter().map(|entry| entry.bytes).sum()
        }];
        let remedy = match Stack::all(generic).is_empty() {
            true => "",
            false => "; `--targets Linear --targets 're:.*experts'` quantizes them all the same",
        };
        warnings.push(format!(
            "the stacked experts, {}% of the source, stay in floats, as transformers 5.21 loads no \
             quantized ones for `{model_type}`: {}{remedy}",
            100 * part / whole,
            some_of(&names, 1)
        ));
    }
    warnings
}
