//! Simulates several kinds of arithmetic on a trace's first layers, and holds their errors against
//! the trace's.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter;
use std::rc::Rc;

use bloomery_checkpoint::internal::{Category, Op, StageKind};
use bloomery_runtime::internal::Matrix;
use fastrand::Rng;

use super::cache::CacheErrors;
use crate::replay::native::arithmetic::Arithmetic;
use crate::replay::native::noise::Noise;
use crate::replay::native::sweep::tasks;
use crate::replay::native::{NativeReplayer, Step, StepLoader};
use crate::replay::{Outcome, StageId};
use crate::tolerance::measure::distance;
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::{
    COSINE_DEVIATIONS, MIN_ERROR_COSINE, PROBED_LAYERS, STAGE_MARGIN, SURE_ERROR_COSINE,
    VISIBLE_SHARE,
};
use crate::{Result, columns};

/// One recorded stage under one kind of arithmetic.
pub struct Sample {
    /// The stage's real error, the simulated one, and its noise floor without that arithmetic.
    pub error: f64,
    pub simulated: f64,
    pub floor: f64,
    /// By token, between the real error and the simulated one.
    cosines: Vec<f64>,
}

impl Sample {
    fn new(recorded: &Matrix, plain: &Matrix, simulated: &Matrix, floor: f64) -> Self {
        // What all of a token's values have in common would be alike by chance.
        let centred_error = |row: &[f32], plain: &[f32]| {
            let errors: Vec<_> =
                row.iter().zip(plain).take(recorded.width()).map(|(x, plain)| x - plain).collect();
            let mean = errors.iter().sum::<f32>() / errors.len() as f32;
            errors.into_iter().map(|error| error - mean).collect::<Vec<_>>()
        };
        let cosines = recorded.rows().zip(simulated.rows()).zip(plain.rows()).map(
            |((real, simulated), plain)| {
                let [a, b] = [real, simulated].map(|row| centred_error(row, plain));
                columns::dot(&a, &b) / (columns::dot(&a, &a) * columns::dot(&b, &b)).sqrt()
            },
        );
        let cosines = cosines.filter(|cosine| cosine.is_finite()).collect();
        Self {
            error: distance(plain, recorded).0,
            simulated: distance(plain, simulated).0,
            floor,
            cosines,
        }
    }

    /// Whether the simulated error would show beside the stage's other noise, and beside any fault.
    pub fn is_visible(&self) -> bool {
        self.simulated > VISIBLE_SHARE * self.floor
            && self.simulated > MIN_ERROR_COSINE * self.error
    }

    pub fn mean_cosine(&self) -> f64 {
        self.cosines.iter().sum::<f64>() / self.cosines.len().max(1) as f64
    }

    /// Whether the real error holds the simulated one.
    pub fn matches(&self) -> bool {
        let (mean, count) = (self.mean_cosine(), self.cosines.len() as f64);
        let variance =
            self.cosines.iter().map(|cosine| (cosine - mean).powi(2)).sum::<f64>() / (count - 1.0);
        let is_significant =
            count > COSINE_DEVIATIONS && mean >= COSINE_DEVIATIONS * (variance / count).sqrt();
        STAGE_MARGIN * self.error >= self.simulated
            && (mean >= SURE_ERROR_COSINE || (mean >= MIN_ERROR_COSINE && is_significant))
    }
}

pub struct Probe<'r, 'a> {
    replayer: &'r NativeReplayer<'a>,
    outcomes: &'r [Outcome],
    /// In order. The last stage of each is recorded.
    spans: Vec<Vec<StageId>>,
}

impl<'r, 'a> Probe<'r, 'a> {
    pub fn new(replayer: &'r NativeReplayer<'a>, outcomes: &'r [Outcome]) -> Self {
        let stages = &replayer.graph.stages;
        let mut spans: Vec<_> =
            tasks(replayer).into_iter().filter_map(|task| task.judges).collect();
        let has_product = |span: &Vec<StageId>| span.iter().any(|&id| stages[id].op.is_product());
        // Where most layers have no attention, the first few may have no cache.
        let attentions = stages
            .iter()
            .filter(|stage| stage.kind() == StageKind::Attention && !stage.place.in_tower);
        let with_cache =
            attentions.filter_map(|stage| stage.place.layer).take(PROBED_LAYERS - 1).last();
        let layers = with_cache.map_or(0, |layer| layer + 1).max(PROBED_LAYERS);
        let end = replayer.graph.layer_ends().get(layers).copied().unwrap_or(stages.len());
        let early = spans.iter().take_while(|span| span[span.len() - 1] < end).count();
        let later =
            spans.split_off(early.max(spans.iter().position(has_product).map_or(0, |at| at + 1)));
        // With layers' outputs alone, a fault in every layer leaves only the head to go by.
        let is_head = |span: &Vec<StageId>| {
            let is_known = |input: &StageId| span.contains(input) || replayer.records(*input);
            span.iter().all(|&id| {
                stages[id].place.layer.is_none() && stages[id].inputs.iter().all(is_known)
            })
        };
        if spans.iter().filter(|span| has_product(span)).count() <= PROBED_LAYERS {
            spans.extend(later.into_iter().next_back().filter(is_head));
        }
        Self { replayer, outcomes, spans }
    }

    /// Whether the first recorded product lies beyond the probed layers. Rounding errors change later
    /// roundings, so there a simulation soon loses track of them.
    pub fn is_distant(&self) -> bool {
        let is_mixer = |&&id: &&StageId| {
            matches!(
                self.replayer.graph.stages[id].op.category(),
                Category::Attention | Category::Recurrence
            )
        };
        let depth = |span: &Vec<StageId>| span.iter().filter(is_mixer).count();
        self.spans.iter().map(depth).find(|&depth| depth > 0).is_some_and(|depth| depth > 1)
            && self.spans.iter().filter(|span| span.len() > 1).count() <= 2
    }

    /// For each of `candidates`, the recorded stages that it changes.
    pub fn run(&self, candidates: &[Arithmetic]) -> Result<(Vec<Vec<Sample>>, CacheErrors<'a>)> {
        let NativeReplayer { graph, bound, .. } = *self.replayer;
        let (loader, pass) = (StepLoader::new(self.replayer)?, bound.trace.pass());
        let mut samples: Vec<_> = candidates.iter().map(|_| Vec::new()).collect();
        let mut caches = CacheErrors::new(pass);
        let mut readers = vec![0; graph.stages.len()];
        self.spans
            .iter()
            .flatten()
            .flat_map(|&id| &graph.stages[id].inputs)
            .for_each(|&id| readers[id] += 1);

        // By stage, its plain value and then that under each candidate.
        let mut values: HashMap<StageId, Vec<Rc<Matrix>>> = HashMap::new();
        let shared = |x: Matrix| Vec::from_iter(iter::repeat_n(Rc::new(x), 1 + candidates.len()));
        for &id in self.spans.iter().flatten() {
            let step = loader.load(id)?;
            for &input in &step.stage.inputs {
                if let Entry::Vacant(place) = values.entry(input) {
                    place.insert(shared(bound.read(input, None)?.expect("it was not replayed")));
                }
            }
            let inputs = |run: usize| {
                step.stage.inputs.iter().map(|id| &*values[id][run]).collect::<Vec<_>>()
            };
            let plain = Rc::new(step.eval(&inputs(0), pass));
            let mut outputs = vec![plain.clone()];
            for (run, &candidate) in (1..).zip(candidates) {
                let step = loader.with_arithmetic(step.clone(), candidate)?;
                let has_plain_inputs =
                    inputs(run).into_iter().zip(inputs(0)).all(|(a, b)| std::ptr::eq(a, b));
                outputs.push(match has_plain_inputs && !step.loses_precision() {
                    true => plain.clone(),
                    false => Rc::new(self.simulate(&step, &inputs(run))),
                });
            }
            let recorded = self
                .replayer
                .records(id)
                .then(|| bound.read(id, Some(&plain)))
                .transpose()?
                .flatten();
            caches.see(&step, &inputs(0), &plain, recorded.as_ref());
            if let Some(recorded) = recorded {
                let judged =
                    self.outcomes[id].judgement().map(|judgement| judgement.measure.noise_floor);
                let floor = judged.unwrap_or(roundoff(self.replayer.precision).into());
                for (samples, simulated) in samples.iter_mut().zip(&outputs[1..]) {
                    let is_changed = !Rc::ptr_eq(simulated, &plain);
                    samples.extend(
                        is_changed.then(|| Sample::new(&recorded, &plain, simulated, floor)),
                    );
                }
                outputs = shared(recorded);
            }
            values.insert(id, outputs);
            step.stage.inputs.iter().for_each(|&input| readers[input] -= 1);
            values.retain(|&id, _| readers[id] > 0);
        }
        Ok((samples, caches))
    }

    fn simulate(&self, step: &Step, inputs: &[&Matrix]) -> Matrix {
        let routes = match &step.stage.op {
            Op::Experts(shape) => Some(step.route(shape, inputs[1])),
            _ => None,
        };
        let noise = Noise::of_arithmetic(step, self.replayer.bound.trace.pass());
        noise.perturb(inputs, routes.as_ref(), false, &mut Rng::with_seed(step.id as u64))
    }
}
