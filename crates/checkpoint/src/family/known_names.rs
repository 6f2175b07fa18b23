//! The stage names of the families with plain attention, for reading a trace with no model at hand.
//! They are taken from each family's own graph. The other families order the same names in other
//! ways, so their traces are read as any unknown model's are.

use std::sync::LazyLock;

use super::{FAMILIES, Family, fused_parts, internvl};
use crate::config::Config;
use crate::container::Store;
use crate::json::Object;
use crate::{Graph, Names, Settings, Stage, StageKind};

/// Those up to GPT-2.
pub(super) fn families() -> &'static [&'static Family] {
    FAMILIES.split_inclusive(|family| family.model_type == "gpt2").next().expect("there are some")
}

static CATALOG: LazyLock<Catalog> = LazyLock::new(Catalog::of_all_families);

/// A name that a trace may have, in the order in which the values are finished.
#[derive(Debug)]
struct Entry {
    /// Within a layer, it is relative to the layer.
    name: String,
    /// `None` for a module that only hands on another stage's output.
    kind: Option<StageKind>,
}

#[derive(Debug, Default)]
struct Catalog {
    /// The names outside the layers, with each stack of layers in its place among them.
    outline: Vec<Entry>,
    /// By the module that lists its layers, a stack and the names within one of them.
    stacks: Vec<(&'static str, Vec<Entry>)>,
}

/// `model.layers.3.mlp.up_proj` is `mlp.up_proj` in layer 3 of the stack `model.layers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InLayer<'a> {
    pub stack: &'static str,
    pub layer: usize,
    /// Empty for the layer's own output.
    pub stage: &'a str,
}

impl<'a> InLayer<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let mut stacks = CATALOG.stacks.iter().map(|stack| stack.0);
        stacks.find_map(|stack| Self::within(stack, name))
    }

    fn within(stack: &'static str, name: &'a str) -> Option<Self> {
        let rest = name.strip_prefix(stack)?.strip_prefix('.')?;
        let (layer, stage) = rest.split_once('.').unwrap_or((rest, ""));
        Some(Self { stack, layer: layer.parse().ok()?, stage })
    }
}

/// The stages that a layer of `stack` may have, fused ones included, in order.
pub fn layer_stages(stack: &str) -> impl Iterator<Item = &'static str> {
    let stages = CATALOG.layer(stack).iter().filter(|entry| entry.kind.is_some());
    stages.map(|entry| entry.name.as_str())
}

/// The kind of the stage called `name`. Where families use one name differently, it is Llama's.
pub fn kind(name: &str) -> Option<StageKind> {
    let (list, name) = match InLayer::of(name) {
        Some(InLayer { stack, stage, .. }) => (CATALOG.layer(stack), stage),
        None => (&CATALOG.outline[..], name),
    };
    list.iter().find(|entry| entry.name == name)?.kind
}

/// A key that sorts stages, and modules' inputs, in the order of any model. `None` for a name that
/// no family has.
pub fn order(name: &str) -> Option<(usize, usize, usize, bool)> {
    let (module, output) = name.strip_suffix(".input").map_or((name, true), |name| (name, false));
    // A block's input comes before the modules inside it.
    let rank = |list: &[Entry], name: &str| {
        let own = list.iter().position(|known| known.name == name)?;
        let inside =
            |known: &Entry| is_inside(&known.name, name) && !known.name.ends_with(".input");
        Some(if output { own } else { list.iter().position(inside).unwrap_or(own) })
    };
    Some(match InLayer::of(module) {
        Some(InLayer { stack, layer, stage }) => {
            (rank(&CATALOG.outline, stack)?, layer, rank(CATALOG.layer(stack), stage)?, output)
        }
        None => (rank(&CATALOG.outline, module)?, 0, 0, output),
    })
}

fn is_inside(name: &str, parent: &str) -> bool {
    parent.is_empty() || name.strip_prefix(parent).is_some_and(|rest| rest.starts_with('.'))
}

impl Catalog {
    fn of_all_families() -> Self {
        let mut catalog = Self::default();
        for (index, family) in families().iter().enumerate() {
            let mut settings = example(family);
            settings.vision = (index == 0).then(internvl::example);
            catalog.add(&settings);
        }
        catalog
    }

    fn layer(&self, stack: &str) -> &[Entry] {
        self.stacks.iter().find(|known| known.0 == stack).map_or(&[], |known| &known.1)
    }

    fn add(&mut self, settings: &Settings) {
        let graph = Graph::new(settings, true);
        let mut outline = Vec::new();
        for run in graph.stages.chunk_by(|a, b| a.place.sibling(b.kind()) == b.place) {
            let place = run[0].place;
            let names = settings.names_at(place);
            let entries = run.iter().flat_map(|stage| entries(stage, names, settings));
            if place.layer.is_none() {
                outline.extend(entries);
                continue;
            }
            outline.push(Entry { name: names.layers.into(), kind: None });
            if self.layer(names.layers).is_empty() {
                self.stacks.push((names.layers, Vec::new()));
            }
            let stack = self.stacks.iter_mut().find(|stack| stack.0 == names.layers);
            merge(&mut stack.expect("added above").1, with_parents(entries.collect()));
        }
        merge(&mut self.outline, outline);
    }
}

/// The settings of a family's default config, with one layer of each sort.
fn example(family: &Family) -> Settings {
    let empty = Object::new();
    let config = Config::new(&empty, "the defaults");
    let mut settings = family.settings(&config, &Store::default()).expect("valid defaults");
    settings.layers.dedup();
    settings
}

/// A stage's entry, after those of the fused modules that begin with it, and before those of the
/// modules that hand it on.
fn entries(stage: &Stage, names: &Names, settings: &Settings) -> Vec<Entry> {
    let fused = fused_parts(stage.place, settings).into_iter().rev();
    let fused =
        fused.filter(|part| part.ranges[0].start == 0).map(|part| part.beside(stage.label()));
    let own = fused.chain([stage.label().into()]).map(|name| (name, Some(stage.kind())));
    let is_module = |name: &&String| !name.ends_with(".input") && is_under(name, names);
    let others = stage.aliases.iter().filter(is_module).map(|name| (name.clone(), None));
    let entry = |(name, kind): (String, _)| {
        let local = InLayer::within(names.layers, &name).map(|found| found.stage.to_owned());
        Entry { name: local.unwrap_or(name), kind }
    };
    own.chain(others).map(entry).collect()
}

fn is_under(name: &str, names: &Names) -> bool {
    name == names.root() || is_inside(name, names.root())
}

/// A layer's `entries`, with each block that has none after its last module.
fn with_parents(mut entries: Vec<Entry>) -> Vec<Entry> {
    for at in (0..entries.len()).rev() {
        let Some((parent, _)) = entries[at].name.split_once('.') else { continue };
        if entries.iter().all(|entry| entry.name != parent) {
            entries.insert(at + 1, Entry { name: parent.into(), kind: None });
        }
    }
    entries
}

/// Puts each new entry after the one that came before it in its own model.
fn merge(known: &mut Vec<Entry>, entries: Vec<Entry>) {
    let mut next = 0;
    for entry in entries {
        match known.iter().position(|known| known.name == entry.name) {
            Some(at) => next = at + 1,
            None => {
                known.insert(next, entry);
                next += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limits of a diff of two traces grow with a stage's index in this list.
    #[test]
    fn llama_like_layers_have_the_released_stages_in_order() {
        let released = "input_layernorm self_attn.wqkv self_attn.qkv_proj self_attn.q_proj \
            self_attn.k_proj self_attn.v_proj self_attn.q_norm self_attn.k_norm self_attn.q_rope \
            self_attn.k_rope self_attn.k_cache self_attn.v_cache self_attn.o_proj.input \
            self_attn.o_proj post_attention_layernorm.input post_attention_layernorm \
            pre_feedforward_layernorm.input pre_feedforward_layernorm mlp.gate mlp.gate_up_proj \
            mlp.gate_proj mlp.up_proj mlp.down_proj.input mlp.down_proj mlp \
            post_feedforward_layernorm ";
        let found: Vec<_> = layer_stages(Names::LLAMA.layers).collect();
        assert_eq!(found, released.split(' ').collect::<Vec<_>>());
    }

    #[test]
    fn every_family_s_stages_sort_as_they_run() {
        for family in families() {
            let settings = Settings { vision: Some(internvl::example()), ..example(family) };
            let mut graph = Graph::new(&settings, family.names.layers == Names::LLAMA.layers);
            graph.stages.retain(|stage| stage.place.layer.is_none_or(|layer| layer < 2));
            let keys: Vec<_> =
                graph.stages.iter().map(|stage| order(stage.label()).unwrap()).collect();
            assert!(keys.is_sorted(), "{}", family.model_type);
        }
    }

    #[test]
    fn a_block_s_input_sorts_before_its_modules_and_its_output_after() {
        let names =
            ["self_attn.input", "self_attn.q_proj", "self_attn.o_proj", "self_attn", "mlp.input"];
        assert!(names.map(|name| order(&format!("model.layers.7.{name}")).unwrap()).is_sorted());
        assert_eq!(order("model.layers.7.self_attn.rotary_emb"), None);
    }
}
