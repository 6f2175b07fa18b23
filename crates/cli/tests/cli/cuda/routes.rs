//! Which experts a run's router logits call for.

use std::collections::BTreeSet;
use std::path::Path;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Graph, Op};
use bloomery_runtime::internal::{Activations, Loader, Matrix, reference};

use crate::support::{Scratch, command, ids_argument, read_tensors, run};

/// Whether a token of `trace` takes other experts under `options` than on the reference backend.
pub fn differ(model: &Path, trace: &Path, options: &[&str], token: usize) -> bool {
    let ids = read_tensors(trace)["input_ids"].ids();
    let [ours, exact] =
        [options, &["--device=reference"]].map(|options| of_last(model, &ids[..=token], options));
    ours != exact
}

/// The experts of the last of `ids`, in each layer that has any.
fn of_last(path: &Path, ids: &[i64], options: &[&str]) -> Vec<BTreeSet<usize>> {
    let (scratch, ids) = (Scratch::new(), ids_argument(ids));
    let mut command = command(&["run".as_ref(), path.as_ref(), ids.as_ref()]);
    run(command.args(options).args(["-n0", "--trace"]).arg(scratch.path("trace"))).exits(0);
    let (recorded, model) = (read_tensors(&scratch.path("trace")), Model::open(path).unwrap());
    let graph = Graph::new(&model.settings, false);
    let loader = Loader::new(&model, Activations::Float).unwrap();
    let chosen = graph.stages.iter().filter_map(|stage| {
        let Op::Experts(shape) = &stage.op else { return None };
        let router = &graph.stages[stage.inputs[1]];
        let logits = Matrix::new(router.width, recorded[router.label()].floats());
        let operands = loader.load_without_weights(&stage.op).unwrap();
        reference::route(shape, &operands, &logits).pop().map(BTreeSet::from_iter)
    });
    chosen.collect()
}
