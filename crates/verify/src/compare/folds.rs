//! Finds, in two models' weights, the scales that AWQ or SmoothQuant moved from one module into the
//! projections that read it.

use std::collections::HashMap;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Graph, Op, Role, StageId, StageKind, Weight};

use crate::replay::BasisChange;
use crate::replay::native::basis::spread;
use crate::tolerance::thresholds::{GAIN_DEVIATIONS, UNDONE_SCALE_RATIO};
use crate::{Result, columns};

/// By module, the factors that turn the reference's rows and columns into the engine's.
#[derive(Default)]
pub struct Factors {
    pub rows: HashMap<String, Vec<f32>>,
    pub columns: HashMap<String, Vec<f32>>,
}

pub struct Folds<'a> {
    models: [&'a Model; 2],
    /// By module, the projections that would have to undo a scale on its outputs, each with the
    /// stage that spreads that scale over its inputs.
    readers: HashMap<String, Vec<(String, StageId)>>,
    graph: Graph,
    pub found: Factors,
}

impl<'a> Folds<'a> {
    pub fn new(reference: &'a Model, engine: &'a Model) -> Self {
        let (graph, mut readers) = (Graph::new(&engine.settings, false), HashMap::new());
        let reading = |id: StageId| {
            let stage = &graph.stages[id];
            // A gate on attention's output keeps each column in its place.
            let input = &graph.stages[stage.inputs[0]];
            let through = if input.kind() == StageKind::GatedAttention {
                input.inputs[1]
            } else {
                stage.inputs[0]
            };
            let reads_input = |name: &&String| {
                engine.module(name).is_some_and(|module| !is_expert_down(&module.role))
            };
            stage
                .op
                .modules()
                .iter()
                .filter(reads_input)
                .map(move |module| (module.clone(), through))
        };
        for (id, stage) in graph.stages.iter().enumerate() {
            match (&stage.op, stage.op.modules()) {
                (Op::Experts(experts), _) => readers.extend(
                    experts
                        .projections()
                        .iter()
                        .map(|[_, up, down]| (up.clone(), vec![(down.clone(), id)])),
                ),
                (_, [module]) => {
                    readers.extend((BasisChange::Scaled.undone_by(&graph, id)).map(|stages| {
                        (module.clone(), stages.into_iter().flat_map(reading).collect())
                    }))
                }
                _ => {}
            }
        }
        Self { models: [reference, engine], readers, graph, found: Factors::default() }
    }

    /// Looks for a scale on the outputs of `module` that is undone where they are read. Returns
    /// whether there is one. A reader that misses it then differs by itself.
    pub fn find(&mut self, module: &str) -> Result<bool> {
        let Some(readers) = self.readers.get(module) else { return Ok(false) };
        let pair = |module: &str| -> Result<Option<[Weight; 2]>> {
            if self.models.iter().any(|model| model.module(module).is_none()) {
                return Ok(None);
            }
            let [reference, engine] = [self.weight(0, module)?, self.weight(1, module)?];
            let reference = self.apply(module, &reference, 0.0).unwrap_or(reference);
            Ok((reference.shape() == engine.shape()).then_some([reference, engine]))
        };
        let Some([reference, engine]) = pair(module)? else { return Ok(false) };
        let mut factors: Vec<_> = match reference.shape() {
            [1, _] => column_sums(&reference, &engine).iter().map(ratio).collect(),
            _ => row_ratios(&reference, &engine),
        };
        let (mut found, mut undoers, mut pooled) = (Vec::new(), 0, Undoing::default());
        for (reader, through) in readers {
            let Some([theirs, ours]) = pair(reader)? else { return Ok(false) };
            let (sums, stage) = (column_sums(&theirs, &ours), &self.graph.stages[*through]);
            // If the reading projection is unquantized, its columns give the scale more exactly
            // than quantized rows do.
            if engine.quantized().is_some() && ours.quantized().is_none() {
                let sources =
                    spread(&(0..factors.len()).map(|row| row as f32).collect::<Vec<_>>(), stage);
                sources
                    .iter()
                    .zip(&sums)
                    .for_each(|(&row, sums)| factors[row as usize] = ratio(sums).recip());
            }
            let undo: Vec<_> = spread(&factors, stage).into_iter().map(f32::recip).collect();
            let error = |factor: &dyn Fn(usize) -> f64| -> f64 {
                let of_column = |(n, [r, cross, e]): (usize, &[f64; 3])| {
                    e - 2.0 * factor(n) * cross + factor(n).powi(2) * r
                };
                sums.iter().enumerate().map(of_column).sum()
            };
            // The rows of v and up may be scaled too, which is found only after this.
            let free = |undo: &[f32]| error_with_free_rows(&theirs, &ours, undo);
            let (with, without) = (error(&|n| undo[n].into()), error(&|_| 1.0));
            let moved: f64 = sums
                .iter()
                .zip(&undo)
                .map(|(sums, &undo)| sums[0] * f64::from(undo - 1.0).powi(2))
                .sum();
            let chance_variance = 4.0 * moved * with / (ours.shape()[0] * undo.len()) as f64;
            let own = Undoing { removed: without - with, moved, chance_variance };
            pooled.add(&own);
            let undone = with < UNDONE_SCALE_RATIO * without
                || (engine.quantized().is_none() && own.is_clear())
                || (self.readers.contains_key(reader)
                    && free(&undo) < UNDONE_SCALE_RATIO * free(&vec![1.0; undo.len()]));
            undoers += usize::from(undone);
            found.push((reader.clone(), undo));
        }
        let by_most = undoers > 0 && 2 * undoers >= readers.len();
        if !(by_most || (engine.quantized().is_none() && pooled.is_clear())) {
            return Ok(false);
        }
        self.found.columns.extend(found);
        self.found.rows.insert(module.into(), factors);
        Ok(true)
    }

    /// The module that `reader` reads, if no scale was found in it. A slight one may have passed unseen.
    pub fn producer_of(&self, reader: &str) -> Option<String> {
        let is_read = |(module, readers): &(&String, &Vec<(String, StageId)>)| {
            !self.found.rows.contains_key(*module) && readers.iter().any(|(name, _)| name == reader)
        };
        self.readers.iter().find(is_read).map(|(module, _)| module.clone())
    }

    /// Takes back the scale that was found on the outputs of `module`.
    pub fn forget(&mut self, module: &str) {
        self.found.rows.remove(module);
        self.readers[module].iter().for_each(|(reader, _)| drop(self.found.columns.remove(reader)));
    }

    /// The weight that a model computes with, which for Gemma's norms is `1 + w`.
    fn weight(&self, side: usize, module: &str) -> Result<Weight> {
        let (model, weight) = (self.models[side], self.models[side].weight(module)?);
        Ok(if model.module(module).is_some_and(|module| module.role.plus_one) {
            weight.shifted(1.0)
        } else {
            weight
        })
    }

    /// Whether `module` is a projection whose weight is a single row.
    fn has_one_output(&self, module: &str) -> bool {
        self.models[1].module(module).is_some_and(|own| own.role.kind() == StageKind::SharedLogit)
    }

    /// The reference's `weight` with the scales that were found for `module`, if there are any. A
    /// single row is a norm's weight or a bias, and `offset` is added to it before it is used.
    pub fn apply(&self, module: &str, weight: &Weight, offset: f32) -> Option<Weight> {
        let (rows, columns) = match weight.shape() {
            [1, _] if !self.has_one_output(module) => (None, self.found.rows.get(module)),
            _ => (self.found.rows.get(module), self.found.columns.get(module)),
        };
        rows.or(columns)?;
        let scaled = weight.map_rows(|row, values| {
            let factor = |column: usize| {
                rows.map_or(1.0, |rows| rows[row]) * columns.map_or(1.0, |columns| columns[column])
            };
            values
                .iter()
                .enumerate()
                .map(|(column, x)| (x + offset) * factor(column) - offset)
                .collect::<Vec<_>>()
        });
        Some(Weight::from_f32(weight.shape(), &scaled.concat()))
    }
}

/// What allowing for a scale does to the squared error of its readers.
#[derive(Default)]
struct Undoing {
    removed: f64,
    /// What it would remove if they undid the scale.
    moved: f64,
    /// The variance that their quantization gives `removed`.
    chance_variance: f64,
}

impl Undoing {
    fn add(&mut self, other: &Self) {
        self.removed += other.removed;
        self.moved += other.moved;
        self.chance_variance += other.chance_variance;
    }

    /// A slight scale removes little of the quantization error, but far more than chance could.
    fn is_clear(&self) -> bool {
        self.removed > (GAIN_DEVIATIONS * self.chance_variance.sqrt()).max(self.moved / 2.0)
    }
}

/// Of a mixture's projections, only these do not read its input.
fn is_expert_down(role: &Role) -> bool {
    role.place.expert.is_some() && role.kind() == StageKind::Down
}

/// For each column, the sums of the reference's squares, of the products, and of the engine's squares.
fn column_sums(reference: &Weight, engine: &Weight) -> Vec<[f64; 3]> {
    let [rows, columns] = reference.shape();
    let (mut sums, mut r, mut e) =
        (vec![[0.0; 3]; columns], vec![0.0; columns], vec![0.0; columns]);
    for row in 0..rows {
        reference.decode_row(row, &mut r);
        engine.decode_row(row, &mut e);
        for ((sums, &r), &e) in sums.iter_mut().zip(&r).zip(&e) {
            let (r, e) = (f64::from(r), f64::from(e));
            *sums = [sums[0] + r * r, sums[1] + r * e, sums[2] + e * e];
        }
    }
    sums
}

/// The squared error that is left with the reference's columns times `factors`, and each row's
/// best factor.
fn error_with_free_rows(reference: &Weight, engine: &Weight, factors: &[f32]) -> f64 {
    let errors = reference.map_rows(|row, r| {
        let (r, mut e): (Vec<_>, _) =
            (r.iter().zip(factors).map(|(r, f)| r * f).collect(), vec![0.0; r.len()]);
        engine.decode_row(row, &mut e);
        columns::dot(&e, &e)
            - columns::dot(&r, &e).powi(2) / columns::dot(&r, &r).max(f64::MIN_POSITIVE)
    });
    errors.into_iter().sum()
}

fn row_ratios(reference: &Weight, engine: &Weight) -> Vec<f32> {
    reference.map_rows(|row, r| {
        let mut e = vec![0.0; r.len()];
        engine.decode_row(row, &mut e);
        ratio(&[columns::dot(r, r), columns::dot(r, &e), 0.0])
    })
}

fn ratio([squares, cross, _]: &[f64; 3]) -> f32 {
    Some((cross / squares) as f32).filter(|ratio| ratio.is_normal()).unwrap_or(1.0)
}
