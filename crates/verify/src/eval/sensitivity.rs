//! What each module's quantization costs: the KL of the reference with that module alone taken
//! from the engine.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use bloomery_checkpoint::internal::{Category, Graph, Module, Place, Role, StageId, StageKind};
use bloomery_checkpoint::{Model, Progress, Unit};
use bloomery_runtime::internal::{
    Activations, Kernel, Loader, Matrix, OptionsExt, Pass, logit_pieces,
};
use bytesize::ByteSize;
use rayon::prelude::*;
use serde::Serialize;

use super::distribution::Distributions;
use super::{Request, Suggestion, digits};
use crate::compare::folds::Factors;
use crate::compare::weights;
use crate::{Error, Result, columns};

/// The number of modules in the text report. The JSON has all of them.
const SHOWN: usize = 12;
/// Up to this many of the reference's logits are kept for all trials, in 256 MiB with their
/// probabilities. The rest are computed again for each.
const MAX_KEPT_LOGITS: usize = 1 << 25;

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Sensitivity {
    pub tokens: usize,
    /// From the most costly down.
    pub modules: Vec<Cost>,
    pub suggestion: Suggestion,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// A module, or the block that holds a layer's experts.
    pub name: String,
    pub kl: f64,
    /// The bytes that leaving it unquantized would add.
    pub extra_bytes: u64,
    /// How `--ignore` names it.
    pub target: String,
    #[serde(skip)]
    pub(super) place: Place,
}

/// One stage with the engine's weights, to run in place of the reference's.
struct Swap {
    id: StageId,
    kernel: Kernel,
    /// If AWQ moved scales, the factors that scale the input as the engine expects it, and that
    /// scale the output back.
    into: Option<Vec<f32>>,
    back: Option<Vec<f32>>,
}

/// The outputs that later stages read.
type Live = HashMap<StageId, Matrix>;

struct Reference {
    graph: Graph,
    kernels: Vec<Kernel>,
}

pub fn measure(
    reference: &Model,
    engine: &Model,
    windows: &[Vec<u32>],
    request: &Request,
    progress: &dyn Progress,
) -> Result<Sensitivity> {
    let graph = Graph::new(&reference.settings, false);
    let is_quantized =
        |name: &String| engine.module(name).is_some_and(|own| own.encoding.scheme().is_some());
    let quantized: Vec<_> = (0..graph.stages.len())
        .filter(|&id| graph.stages[id].op.modules().iter().any(is_quantized))
        .collect();
    let theirs = Graph::new(&engine.settings, false);
    if quantized.is_empty()
        || !graph.stages.iter().map(|s| s.label()).eq(theirs.stages.iter().map(|s| s.label()))
    {
        let problem = format!("{} is not a quantization of {}", engine.name, reference.name);
        return Err(Error::Incomparable {
            problem,
            hint: "`--sensitivity` takes a float model, and then a quantized one",
        });
    }
    let origin = weights::Origin { requantized: true, rotated: false };
    let Factors { rows, columns } = weights::compare(reference, engine, origin, progress)?.folds;
    let loaders = [
        Loader::new(reference, Activations::Float)?,
        Loader::new(engine, request.options.decisions().quantize_activations)?,
    ];
    let kernels =
        graph.stages.iter().map(|stage| Ok(Kernel::new(stage, loaders[0].load(&stage.op)?)));
    let float = Reference { kernels: kernels.collect::<Result<_>>()?, graph };

    let (count, ends) = (float.graph.stages.len(), float.graph.layer_ends());
    let width = reference.settings.vocab_size.min(engine.settings.vocab_size);
    let head = count - 1;
    let logits = |x: &Matrix, piece: &Range<usize>, swap: Option<&Swap>| {
        let input = Live::from([(head - 1, x.piece(piece.clone()))]);
        columns::finish_logits(
            float.output(head..count, input, swap, &[]),
            reference.settings.logits,
        )
    };
    let kept_tokens = MAX_KEPT_LOGITS / width / windows.len();
    let expect = |ids: &Vec<u32>| {
        let x = float.output(0..head, Live::new(), None, ids);
        let keep = |piece: Range<usize>| {
            let kept = (piece.end <= kept_tokens)
                .then(|| Distributions::new(logits(&x, &piece, None), width));
            (piece, kept)
        };
        let pieces: Vec<_> = logit_pieces(ids.len(), width).into_iter().map(keep).collect();
        (x, pieces)
    };
    let expected: Vec<_> = windows.par_iter().map(expect).collect();
    let tokens = windows.iter().map(|ids| ids.len() - 1).sum();
    // What lies before a module's layer is the same for every trial, and is run only once.
    let (mut start, mut before, mut modules) = (0, vec![Live::new(); windows.len()], Vec::new());
    progress.start(
        "trying each module",
        quantized.iter().map(|id| (count - id) as u64).sum(),
        Unit::SlowSteps,
    );
    for id in quantized {
        if let Some(&end) = ends.iter().rfind(|&&end| start < end && end <= id) {
            let advance = |(live, ids): (Live, &Vec<u32>)| float.run(start..end, live, None, ids);
            (before, start) = (before.into_par_iter().zip(windows).map(advance).collect(), end);
        }
        let stage = &theirs.stages[id];
        let inverse =
            |factors: Option<&Vec<f32>>| factors.map(|all| all.iter().map(|x| x.recip()).collect());
        let swap = Swap {
            id,
            kernel: Kernel::new(stage, loaders[1].load(&stage.op)?),
            into: inverse(columns.get(&stage.op.modules()[0])),
            back: inverse(rows.get(stage.label())),
        };
        let trial = |window: usize| {
            let (ids, (own, pieces)) = (&windows[window], &expected[window]);
            let x = float.output(start..head, before[window].clone(), Some(&swap), ids);
            let compare = |(piece, kept): &(Range<usize>, Option<Distributions>)| {
                let (theirs, next) = (logits(&x, piece, Some(&swap)), &ids[piece.start + 1..]);
                match kept {
                    Some(kept) => kept.compare(&theirs, next),
                    None => {
                        Distributions::new(logits(own, piece, None), width).compare(&theirs, next)
                    }
                }
            };
            pieces.iter().flat_map(compare).map(|token| token.kl).sum::<f64>()
        };
        let sums: Vec<_> = (0..windows.len()).into_par_iter().map(trial).collect();
        let name = stage.label().to_owned();
        let own = stage.op.modules().iter().filter_map(|name| engine.module(name));
        let shared = engine.settings.tied && name == Role::HEAD;
        modules.push(Cost {
            kl: sums.iter().sum::<f64>() / tokens as f64,
            extra_bytes: own.filter(|_| !shared).map(|module| extra_bytes(module, reference)).sum(),
            target: match stage.op.category() {
                Category::Experts => {
                    let list =
                        engine.settings.name_of(stage.place.sibling(StageKind::RoutedExperts));
                    format!("re:{}", regex::escape(&format!("{list}.")))
                }
                _ => name.clone(),
            },
            name,
            place: stage.place,
        });
        progress.advance((count - id) as u64);
    }
    let bytes =
        engine.weight_files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    let suggestion = Suggestion::new(
        &modules,
        engine.settings.tied,
        bytes,
        request.max_size.unwrap_or(bytes + bytes / 10),
    );
    modules.sort_by(|a, b| b.kl.total_cmp(&a.kl));
    Ok(Sensitivity { tokens, modules, suggestion })
}

impl Reference {
    /// The output of the last of `stages`, given the `values` of earlier ones.
    fn output(
        &self,
        stages: Range<StageId>,
        values: Live,
        swap: Option<&Swap>,
        ids: &[u32],
    ) -> Matrix {
        let last = stages.end - 1;
        self.run(stages, values, swap, ids).remove(&last).expect("the last stage has run")
    }

    /// What is live after `stages`, given what was before them.
    fn run(
        &self,
        stages: Range<StageId>,
        mut values: Live,
        swap: Option<&Swap>,
        ids: &[u32],
    ) -> Live {
        let (pass, last_uses) = (Pass::together(ids, 0), self.graph.last_uses());
        for id in stages {
            let mut inputs: Vec<_> =
                self.graph.stages[id].inputs.iter().map(|input| &values[input]).collect();
            let output = match swap.filter(|swap| swap.id == id) {
                None => self.kernels[id].run(&inputs, pass),
                Some(Swap { kernel, into, back, .. }) => {
                    let moved = into.as_ref().map(|factors| columns::scale(inputs[0], factors));
                    inputs.iter_mut().zip(&moved).for_each(|(input, moved)| *input = moved);
                    back.iter()
                        .fold(kernel.run(&inputs, pass), |y, factors| columns::scale(&y, factors))
                }
            };
            values.retain(|&known, _| last_uses[known] > id);
            values.insert(id, output);
        }
        values
    }
}

/// The size of `module` in the reference's floats, less its size now.
fn extra_bytes(module: &Module, reference: &Model) -> u64 {
    let Module { role, encoding, .. } = module;
    let floats = reference.module(&role.name).map_or(*encoding, |own| own.encoding);
    floats.bytes(role.shape).saturating_sub(encoding.bytes(role.shape)) as u64
}

impl fmt::Display for Sensitivity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = &self.modules[..self.modules.len().min(SHOWN)];
        let width = shown.iter().map(|cost| cost.name.len()).max().unwrap_or(0);
        writeln!(
            f,
            "KL with one module quantized, over {} tokens, and the extra size if it is left unquantized:",
            self.tokens
        )?;
        for Cost { name, kl, extra_bytes, .. } in shown {
            writeln!(
                f,
                "  {name:width$}  {:>9}  +{}",
                digits(*kl),
                ByteSize(*extra_bytes).display().si()
            )?;
        }
        if self.modules.len() > SHOWN {
            writeln!(f, "  and {} more, which `--json` lists", self.modules.len() - SHOWN)?;
        }
        write!(f, "\n{}", self.suggestion)
    }
}
