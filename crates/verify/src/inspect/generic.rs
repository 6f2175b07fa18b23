//! A checkpoint whose family is not built in. Nothing says which weights it needs, or how each is
//! used, so only what is a fault in any model is a finding.

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::generic::{Kind, Matrices, Stack};
use bloomery_checkpoint::internal::{Generic, Weights};

use super::report::{Inspection, ModelSummary};
use super::{groups, tokens, weights};
use crate::Result;

pub const HIDDEN_SIZE: [&str; 4] = ["hidden_size", "d_model", "n_embd", "dim"];

pub fn examine(
    model: &Generic,
    inspection: &mut Inspection,
    progress: &dyn Progress,
) -> Result<()> {
    let matrices = Matrices::new(model, None, &Stack::all(model));
    let source = Weights::from(&matrices);
    inspection.groups = groups::of(source);
    let heads =
        model.size(&["num_attention_heads", "n_head", "num_heads", "decoder_attention_heads"]);
    inspection.model = Some(ModelSummary {
        family: model.model_type.clone(),
        built_in: false,
        format: model.format.to_string(),
        layers: model.size(&["num_hidden_layers", "n_layer", "num_layers"]),
        hidden_size: model.size(&HIDDEN_SIZE),
        heads,
        kv_heads: model.size(&["num_key_value_heads"]),
        experts: model.size(&["num_experts", "num_local_experts", "n_routed_experts"]),
        vocab_size: model.size(&["vocab_size"]),
        tied: model.config.get("tie_word_embeddings").and_then(|tied| tied.as_bool()),
        weights: inspection.groups.iter().map(|group| group.weights).sum(),
        bytes: inspection.groups.iter().map(|group| group.bytes).sum(),
    });
    super::note_ledger(&model.ledger, None, inspection);
    inspection.notes.push(
        "the family is not built in, so missing weights, wrong shapes and constant norms are not \
         checked; `bloomery diff` loads the model in PyTorch"
            .into(),
    );
    weights::examine(source, inspection, progress)?;
    tokens::examine(source, inspection)
}

/// The rows of the tokens' embedding, if the config and a stored matrix agree on them.
pub fn vocabulary(matrices: &Matrices) -> Option<usize> {
    let mut embeddings = matrices.modules().iter().filter(|m| matrices.kind(m) == Kind::Embedding);
    let stated = matrices.generic.size(&["vocab_size"])?;
    embeddings.any(|module| module.role.shape[0] == stated).then_some(stated)
}

/// Whether it is a language model that continues a prompt. Others have their own conventions for
/// special tokens.
pub fn continues_text(model: &Generic) -> bool {
    let first = model.config.get("architectures").and_then(|all| all[0].as_str());
    let is_flat =
        !model.config.contains_key("text_config") && !model.config.contains_key("llm_config");
    is_flat && first.is_some_and(|class| class.ends_with("ForCausalLM"))
}
