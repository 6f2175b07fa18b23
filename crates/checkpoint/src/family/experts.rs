//! The config keys of mixtures of experts.

use crate::config::Config;
use crate::{Ffn, Moe, Result, Router, Scoring, Settings, SharedExpert};

/// Far more experts, over all layers, than any real model has.
const MAX_EXPERTS: usize = 1 << 17;

/// `default` has the family's number of experts, and how many each token takes.
pub fn router(config: &Config, layers: usize, default: Router) -> Result<Router> {
    router_under(config, ["num_experts", "num_experts_per_tok"], layers, default)
}

/// The same, for a family with its own keys for those two numbers.
pub fn router_under(
    config: &Config,
    [all, taken]: [&str; 2],
    layers: usize,
    default: Router,
) -> Result<Router> {
    config.pass_over(&["num_local_experts"]);
    let key = if config.raw(all).is_some() { all } else { "num_local_experts" };
    let experts = config.at_most(key, default.experts, MAX_EXPERTS / layers)?;
    let top_k = config.at_most(taken, default.top_k, experts)?;
    Ok(Router { experts, top_k, ..default })
}

/// A router as DeepSeek-V3 has it, for [`grouped`].
pub const fn sigmoid(
    experts: usize,
    top_k: usize,
    [groups, top_groups]: [usize; 2],
    scale: f32,
) -> Router {
    Router { experts, top_k, normalize: true, scoring: Scoring::Sigmoid, groups, top_groups, scale }
}

/// Gives the `sparse` layers DeepSeek-V3's experts: sigmoid scores with a bias, chosen in groups,
/// beside shared experts. `default` and `width` are the family's.
pub fn grouped(
    config: &Config,
    settings: &mut Settings,
    default: Router,
    width: usize,
    sparse: impl Fn(usize) -> bool,
) -> Result<()> {
    // transformers reads none of these, and the publishers' own code does.
    config.one_of("scoring_func", &["sigmoid"])?;
    config.one_of("topk_method", &["noaux_tc"])?;
    config.at_most("moe_layer_freq", 1, 1)?;
    config.pass_over(&[
        "aux_loss_alpha",
        "seq_aux",
        "ep_size",
        "num_nextn_predict_layers",
        "num_mtp_layers",
    ]);

    let keys = ["n_routed_experts", "num_experts_per_tok"];
    let mut router = router_under(config, keys, settings.layers.len(), default)?;
    router.groups = config.size("n_group")?.unwrap_or(default.groups);
    router.top_groups = config.at_most("topk_group", default.top_groups, router.groups)?;
    router.normalize = config.get("norm_topk_prob")?.unwrap_or(!config.is_null("norm_topk_prob"));
    router.scale = config.positive("routed_scaling_factor")?.map_or(default.scale, |x| x as f32);
    let size = router.experts / router.groups;
    if size < 2 || size * router.groups != router.experts {
        let problem = format!(
            "does not split the {} experts into equal groups of two or more",
            router.experts
        );
        return Err(config.error("n_group", problem));
    }
    config.at_most("num_experts_per_tok", router.top_k, size * router.top_groups)?;

    let width = config.size("moe_intermediate_size")?.unwrap_or(width);
    let count = config.at_most("n_shared_experts", 1, router.experts)?;
    let shared = Some(SharedExpert { intermediate_size: count * width, weighted: false });
    let moe =
        Moe { choice_bias: true, shared, ..Moe::new(router, width, settings.mlp().activation) };
    settings.vary(sparse, |layer| layer.ffn.body = Ffn::Experts(moe));
    Ok(())
}
