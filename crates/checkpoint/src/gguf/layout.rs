//! Where each role's rows lie in a GGUF file's tensors.

use std::collections::BTreeSet;
use std::ops::Range;

use super::architecture::Architecture::{self, *};
use super::slot::{Order, Piece, Slot, ValueHeads, Values};
use crate::family::{Family, Part, fused_parts};
use crate::{DeltaNet, Latent, Layer, Mixer, Place, Role, Settings, StageKind};

pub(super) const EMBEDDING: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";
pub(super) const QKV: &str = "attn_qkv";

/// The names of a file's tensors.
#[derive(Clone, Default)]
pub(super) struct TensorNames(pub BTreeSet<String>);

impl TensorNames {
    pub fn has(&self, layer: usize, name: &str) -> bool {
        self.0.contains(&format!("blk.{layer}.{name}"))
    }
}

/// How one model's roles map to tensors.
#[derive(Clone)]
pub struct Layout {
    pub(super) architecture: Architecture,
    pub(super) settings: Settings,
    /// Where llama.cpp takes a role in two ways, it is the rarer one only if that tensor is here.
    pub(super) names: TensorNames,
}

impl Layout {
    /// The name of the tensor that holds `role`'s weight. Roles that share one share its type.
    pub fn tensor(&self, role: &Role) -> String {
        self.slot(role).pieces.swap_remove(0).name
    }

    /// The inputs of `role` stay together in runs of this length, so a block must divide it.
    pub fn unbroken_inputs(&self, role: &Role) -> usize {
        match self.slot(role).order {
            Order::Absorbed { .. } => 1,
            Order::TiledColumns(heads) => heads.head_dim,
            Order::Same | Order::Paired { .. } | Order::TiledRows(_) => role.shape[1],
        }
    }

    /// The names of all the tensors that the roles have.
    pub(super) fn all_names(&self) -> TensorNames {
        let of_role = |role: Role| {
            let slot = self.slot(&role);
            let bias = role.bias.then(|| slot.bias());
            slot.pieces.into_iter().chain(bias).map(|piece| piece.name)
        };
        let roles = Role::all(&self.settings).into_iter().filter(|role| !role.place.in_tower);
        TensorNames(roles.flat_map(of_role).collect())
    }

    pub(super) fn slot(&self, role: &Role) -> Slot {
        let (s, [outputs, inputs]) = (&self.settings, role.shape);
        let Place { layer, expert, kind, .. } = role.place;
        let name = if kind == StageKind::Head && s.tied { EMBEDDING } else { self.name_of(kind) };
        let shape = match kind {
            StageKind::Convolution => role.shape.into(),
            StageKind::SharedLogit => vec![inputs],
            _ => role.stored_shape.clone(),
        };
        let (mut piece, values) = (Piece::new(name, shape, 0..outputs), Values::of(role));
        let Some((index, layer)) = layer.zip(s.layer_at(role.place)) else {
            return Slot { pieces: vec![piece], order: Order::Same, values };
        };
        let has = |module: &str| self.names.has(index, &format!("{module}.weight"));
        if let Some((expert, moe)) = expert.zip(layer.moe()) {
            let fused = StageKind::GATE_UP.iter().position(|&own| own == kind);
            let (name, parts, part) = match fused.filter(|_| has("ffn_gate_up_exps")) {
                Some(part) => ("ffn_gate_up_exps.weight".into(), 2, part),
                None => (name.replace(".weight", "_exps.weight"), 1, 0),
            };
            let (start, all) = ((expert * parts + part) * outputs, moe.router.experts);
            piece = Piece::new(name, vec![all, parts * outputs, inputs], start..start + outputs);
        } else if let Some(Part { module, width, ranges }) = self.part(role.place, &layer, has) {
            let name = format!("{module}.weight");
            piece = Piece { name, shape: vec![width, inputs], rows: ranges };
        }
        let (mut pieces, order) = match &layer.mixer.body {
            Mixer::Latent(latent) if kind == StageKind::KvUp && !has("attn_kv_b") => {
                absorbed(latent)
            }
            Mixer::DeltaNet(net) if self.architecture.tiles_value_heads() => {
                (vec![piece], tiled(kind, *net))
            }
            Mixer::Attention(attention)
                if self.architecture.pairs_rows()
                    && matches!(kind, StageKind::Query | StageKind::Key) =>
            {
                (vec![piece], Order::Paired { head_dim: attention.head_dim })
            }
            _ => (vec![piece], Order::Same),
        };
        pieces.iter_mut().for_each(|piece| piece.name.insert_str(0, &format!("blk.{index}.")));
        Slot { pieces, order, values }
    }

    /// The rows of the role at `place`, if it shares a tensor. `has` tells the layer's tensors.
    fn part(&self, place: Place, layer: &Layer, has: impl Fn(&str) -> bool) -> Option<Part> {
        use StageKind::{DeltaBeta, DeltaDecay, DeltaGate, DeltaQkv};
        let Mixer::DeltaNet(net) = layer.mixer.body else {
            let gate_up = Part::of_gate_up("ffn_up", place.kind, layer);
            let qkv = Part::of_qkv(QKV, place.kind, layer).filter(|_| has(QKV));
            return qkv.or(gate_up.filter(|_| self.architecture == Phi3));
        };
        let as_published = |module| {
            fused_parts(place, &self.settings).into_iter().next().map(|own| Part { module, ..own })
        };
        let stacked = |module, widths: [usize; 2], is_second: bool| {
            has(module).then(|| Part::stacked(module, &widths, is_second.into()))
        };
        let (heads, inner) = (net.value_heads, net.value_heads * net.value_dim);
        match (self.architecture, place.kind) {
            (Qwen3Next, DeltaQkv | DeltaGate) if has("ssm_in") => as_published("ssm_in"),
            (Qwen3Next, DeltaBeta | DeltaDecay) => as_published("ssm_ba"),
            (Qwen35, kind @ (DeltaQkv | DeltaGate)) => {
                stacked("attn_qkv_gate", [net.channels(), inner], kind == DeltaGate)
            }
            (Qwen35, kind @ (DeltaBeta | DeltaDecay)) => {
                stacked("ssm_beta_alpha", [heads; 2], kind == DeltaDecay)
            }
            _ => None,
        }
    }

    /// llama.cpp's name for the weight of a stage, less `blk.N.`.
    fn name_of(&self, kind: StageKind) -> &'static str {
        use StageKind::*;
        match kind {
            Embedding => EMBEDDING,
            PositionEmbedding => "position_embd.weight",
            InputsEmbedding => "per_layer_token_embd.weight",
            InputsProjection => "per_layer_model_proj.weight",
            InputsNorm => "per_layer_proj_norm.weight",

            MixerNorm => "attn_norm.weight",
            Qkv | DeltaQkv => "attn_qkv.weight",
            Query => "attn_q.weight",
            Key => "attn_k.weight",
            Value => "attn_v.weight",
            QueryNorm => "attn_q_norm.weight",
            KeyNorm => "attn_k_norm.weight",
            Sinks => "attn_sinks.weight",
            AttentionOutput => "attn_output.weight",
            MixerPostNorm => "post_attention_norm.weight",

            QueryDown => "attn_q_a.weight",
            QueryLatentNorm => "attn_q_a_norm.weight",
            QueryUp => "attn_q_b.weight",
            KvDown => "attn_kv_a_mqa.weight",
            KvLatentNorm => "attn_kv_a_norm.weight",
            KvUp => "attn_kv_b.weight",

            DeltaGate => "attn_gate.weight",
            DeltaBeta => "ssm_beta.weight",
            DeltaDecay => "ssm_alpha.weight",
            Convolution => "ssm_conv1d.weight",
            DecayRate => "ssm_a",
            DecayBias => "ssm_dt.bias",
            DeltaGatedNorm => "ssm_norm.weight",
            DeltaOutput => "ssm_out.weight",

            FfnNorm => match self.architecture {
                Qwen3Next | Qwen35 | Qwen35Moe | GptOss | Glm4Moe => "post_attention_norm.weight",
                _ => "ffn_norm.weight",
            },
            Gate => "ffn_gate.weight",
            Up => "ffn_up.weight",
            Down => "ffn_down.weight",
            FfnPostNorm => "post_ffw_norm.weight",

            Router => "ffn_gate_inp.weight",
            RouterScale => "ffn_gate_inp.scale",
            ChoiceBias => "exp_probs_b.bias",
            ExpertScales => "ffn_down_exps.scale",
            SharedGate => "ffn_gate_shexp.weight",
            SharedUp => "ffn_up_shexp.weight",
            SharedDown => "ffn_down_shexp.weight",
            SharedLogit => "ffn_gate_inp_shexp.weight",
            MlpPostNorm => "post_ffw_norm_1.weight",
            ExpertsNorm => "pre_ffw_norm_2.weight",
            ExpertsPostNorm => "post_ffw_norm_2.weight",

            InputGate => "inp_gate.weight",
            InputProjection => "proj.weight",
            InputPostNorm => "post_norm.weight",
            LayerScalar => "layer_output_scale.weight",

            FinalNorm => "output_norm.weight",
            Head => HEAD,
            _ => unreachable!("no architecture of GGUF has a weight for {kind:?}"),
        }
    }
}

impl Piece {
    fn new(name: impl Into<String>, shape: Vec<usize>, rows: Range<usize>) -> Self {
        Self { name: name.into(), shape, rows: vec![rows] }
    }
}

/// `kv_b_proj` as llama.cpp takes it, to fold its halves into the queries and the output.
fn absorbed(latent: &Latent) -> (Vec<Piece>, Order) {
    let Latent { kv_lora_rank: rank, qk_nope_head_dim: key_dim, v_head_dim: value_dim, .. } =
        *latent;
    let heads = latent.attention.heads;
    let keys = Piece::new("attn_k_b.weight", vec![heads, rank, key_dim], 0..heads * rank);
    let values = Piece::new("attn_v_b.weight", vec![heads, value_dim, rank], 0..heads * value_dim);
    (vec![keys, values], Order::Absorbed { heads })
}

/// The value heads in a stage or a weight of a model of `family`, if llama.cpp reorders them.
pub fn value_heads(family: &'static Family, s: &Settings, place: Place) -> Option<ValueHeads> {
    Architecture::for_family(family).filter(|own| own.tiles_value_heads())?;
    let Mixer::DeltaNet(net) = s.layers.get(place.layer?)?.mixer.body else { return None };
    heads_in(place.kind, net).filter(|_| place.kind != StageKind::DeltaOutput)
}

/// For the output projection, they are in its input.
fn heads_in(kind: StageKind, net: DeltaNet) -> Option<ValueHeads> {
    use StageKind::*;
    let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = net;
    let (start, head_dim) = match kind {
        _ if key_heads == 1 || key_heads == value_heads => return None,
        DeltaQkv | Convolution | ConvolutionActivation => (2 * key_heads * key_dim, value_dim),
        DeltaGate | DeltaRule | DeltaNorm | DeltaGatedNorm | DeltaOutput => (0, value_dim),
        DeltaBeta | DeltaDecay | DecayRate | DecayBias => (0, 1),
        _ => return None,
    };
    Some(ValueHeads { start, key_heads, value_heads, head_dim })
}

fn tiled(kind: StageKind, net: DeltaNet) -> Order {
    use StageKind::*;
    match (kind, heads_in(kind, net)) {
        // All heads share this norm's gain.
        (DeltaGatedNorm, _) | (_, None) => Order::Same,
        (DecayRate | DecayBias | DeltaOutput, Some(heads)) => Order::TiledColumns(heads),
        (_, Some(heads)) => Order::TiledRows(heads),
    }
}
