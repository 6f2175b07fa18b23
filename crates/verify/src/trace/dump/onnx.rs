//! The names that `torch.onnx.export` gives to tensors: `/MODULE/PATH/OP_output_0`. In trtexec's
//! file names each `/` is a `_`.

use std::sync::LazyLock;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::family::known_names::{self, InLayer};
use bloomery_checkpoint::internal::{Place, Role, StageKind};
use regex::Regex;

use super::names::attention;
use crate::Result;
use crate::trace::Trace;

static OUTPUT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)^[/_] (?:(?:language_)?model[/_])*
        (?:layers\.(?<layer>[0-9]+)[/_])?
        (?:(?<block>self_attn|mlp)[/_])?
        (?:(?<module>[a-z_]+)[/_])?
        (?<op>[A-Z][A-Za-z]*(?:_[0-9]+)?)_output_0$";
    Regex::new(pattern).expect("valid pattern")
});
static PRESENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^present\.([0-9]{1,4})\.(?:(k)ey|(v)alue)$").expect("valid pattern")
});

/// The stage that `name` records. Of a module's operations, the one that sorts first is taken:
/// the `Add` of a bias, before the `MatMul`.
pub fn stage_of(name: &str) -> Option<String> {
    if let Some((_, [layer, half])) = PRESENT.captures(name).map(|found| found.extract()) {
        return Some(attention(layer.parse().ok()?, &format!("{half}_cache")));
    }
    let found = OUTPUT.captures(name)?;
    let part = |name| found.name(name).map_or("", |part| part.as_str());
    let (layer, block, module, op) = (part("layer"), part("block"), part("module"), part("op"));
    let is_linear = module.ends_with("_proj") || ["gate", Role::HEAD].contains(&module);
    let stage = match (block, module, op) {
        ("", "", "Add") if !layer.is_empty() => "post_attention_layernorm.input",
        ("", "", "Add_1") if !layer.is_empty() => "",
        ("mlp", "", "Mul") => "down_proj.input",
        (_, "embed_tokens", "Gather") => module,
        (_, _, "Mul_1" | "RMSNormalization") if module.ends_with("norm") => module,
        (_, _, "Add" | "Gemm" | "MatMul") if is_linear => module,
        _ => return None,
    };
    let scope = match (layer, module) {
        ("", Role::HEAD) => String::new(),
        ("", _) => "model".into(),
        _ => format!("model.layers.{layer}"),
    };
    let path = [&scope, block, stage].into_iter().filter(|part| !part.is_empty());
    Some(path.collect::<Vec<_>>().join("."))
}

/// Corrects the names whose meaning depends on the model.
pub fn bind(trace: &mut Trace, model: &Model) -> Result<()> {
    let (settings, mut renames) = (&model.settings, Vec::new());
    for (stage, stored) in trace.stored_names() {
        if stage_of(&stored).as_ref() != Some(&stage) {
            continue;
        }
        let has_bias = model.module(&stage).is_some_and(|module| module.role.bias);
        let kind = known_names::kind(&stage);
        // These come before the bias, and before the embedding's scale.
        if (has_bias && stored.ends_with("MatMul_output_0"))
            || (kind == Some(StageKind::Embedding) && settings.embedding.scale != 1.0)
        {
            trace.leave_out(&[stored]);
        } else if let (Some(kind @ StageKind::MixerResidual), Some(found)) =
            (kind, InLayer::of(&stage))
        {
            // In Gemma, Llama's name for this sum is another tensor's.
            renames.push((stored, settings.name_of(Place::in_layer(found.layer, kind))));
        }
    }
    trace.rename(renames)
}
