//! Which matrices `--quantize` takes.

use bloomery_checkpoint::internal::generic::kinds::last_segment;
use bloomery_checkpoint::internal::generic::{Kind, Matrices};
use bloomery_checkpoint::internal::{Class, Module, Targets, Weight, some_of};

use super::experts;
use crate::{Error, Options, Result};

pub const ASK_PYTORCH: &str = "pass `--python` with an interpreter in which transformers builds \
                               this model, and `--trust-remote-code` if it has code of its own";

/// One list of `--targets` or `--ignore`, by the kind of each entry.
struct List<'a>(Vec<(&'a str, Targets)>);

impl<'a> List<'a> {
    fn of(targets: &'a [String]) -> Result<Self> {
        let parse = |text: &'a String| Ok((&**text, Targets::of(std::slice::from_ref(text))?));
        targets.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// The entries that match `module`.
    fn matching(&self, source: &Matrices, module: &Module) -> Result<Vec<&'a str>> {
        let name = &module.role.name;
        let names = [name.as_str(), &source.loaded_name(name)];
        let mut found = Vec::new();
        for (text, target) in &self.0 {
            found.extend(target.find(&names, module.role.class)?.map(|()| *text));
        }
        Ok(found)
    }
}

/// For each module, whether to quantize it.
pub fn choose(
    source: &Matrices,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Vec<bool>> {
    let (targets, ignore) = (List::of(&options.targets)?, List::of(&options.ignore)?);
    let mut unused: Vec<_> = options.targets.iter().chain(&options.ignore).collect();
    let (mut chosen, mut doubtful, mut tied) = (Vec::new(), Vec::new(), Vec::new());
    for module in source.modules() {
        let (hits, ignored) = (targets.matching(source, module)?, ignore.matching(source, module)?);
        let name = module.role.name.as_str();
        let is_reached = match options.targets.is_empty() {
            true => module.role.is_projection(),
            false => !hits.is_empty(),
        };
        // A class, or a regex such as `re:.*`, does not say what this module is.
        let spells = |part: &str| hits.iter().any(|target| target.contains(part));
        let is_named = spells(last_segment(name));
        let is_wanted = is_reached && ignored.is_empty();
        let takes = match source.kind(module) {
            _ if source.is_stacked(module) => {
                experts::are_taken(source.generic, options) || spells("experts")
            }
            Kind::Linear => true,
            Kind::Head | Kind::Embedding if is_wanted && may_be_tied(source, module)? => {
                tied.push(name);
                false
            }
            Kind::Head | Kind::Embedding => true,
            Kind::StateSpace => is_named,
            Kind::Conv1D | Kind::Doubtful if module.encoding.scheme().is_some() => true,
            Kind::Doubtful => {
                doubtful.extend((is_wanted && !is_named).then_some(name));
                is_named
            }
            Kind::Router | Kind::Conv1D | Kind::Entangled | Kind::Other => false,
        };
        let used =
            |text: &&String| ignored.contains(&&***text) || (takes && hits.contains(&&***text));
        unused.retain(|text| !used(text));
        chosen.push(is_wanted && takes);
    }
    if !doubtful.is_empty() {
        return Err(Error::refused(
            format!(
                "names and shapes do not show whether these are Linear modules: {}",
                some_of(&one_of_each(doubtful), 6)
            ),
            format!("{ASK_PYTORCH}; or name them with `--ignore` or `--targets`"),
        ));
    }
    let nothing = "matches no Linear or Embedding that can be quantized";
    warnings.extend(unused.into_iter().map(|target| format!("`{target}` {nothing}")));
    if !tied.is_empty() {
        let names = some_of(&tied, 3);
        warnings.push(format!(
            "these stay in floats, as the head may be tied to the embedding: {names}"
        ));
    }
    let is_conv1d = |module: &Module| source.kind(module) == Kind::Conv1D;
    if options.targets.is_empty()
        && !chosen.contains(&true)
        && source.modules().iter().any(is_conv1d)
    {
        return Err(Error::refused(
            "this model's projections are `Conv1D` modules, and not Linear",
            "bloomery quantizes those only in a built-in family",
        ));
    }
    Ok(chosen)
}

/// The first of the names that differ only in their numbers.
fn one_of_each(mut names: Vec<&str>) -> Vec<&str> {
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.replace(|c: char| c.is_ascii_digit(), "")));
    names
}

/// Whether a loader may give the weight of this head or embedding to another module too. A tied
/// pair is stored once, or twice with the same values.
fn may_be_tied(source: &Matrices, module: &Module) -> Result<bool> {
    if let Some(classes) = source.classes {
        return Ok(classes
            .owners
            .get(&module.role.weight_key())
            .is_none_or(|owner| !owner.is_alone));
    }
    let config = &source.generic.config;
    let inner = config.get("text_config").map(|inner| &inner["tie_word_embeddings"]);
    let stated: Vec<_> = config.get("tie_word_embeddings").into_iter().chain(inner).collect();
    if stated.iter().any(|tie| **tie == false) && stated.iter().all(|tie| **tie != true) {
        return Ok(false);
    }
    let other = if module.role.class == Class::Embedding { Kind::Head } else { Kind::Embedding };
    let is_partner =
        |own: &&Module| source.kind(own) == other && own.role.shape == module.role.shape;
    let partners = source.modules().iter().filter(is_partner);
    let partners: Vec<Weight> =
        partners.map(|own| source.weight(&own.role.name)).collect::<Result<_, _>>()?;
    let spans_vocabulary =
        source.generic.size(&["vocab_size"]).is_none_or(|size| size == module.role.shape[0]);
    Ok(match partners.is_empty() {
        true => spans_vocabulary,
        false => partners.contains(&source.weight(&module.role.name)?),
    })
}
