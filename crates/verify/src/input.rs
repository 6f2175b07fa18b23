//! Whether two traces were made from the same input. Each could be right for its own, so no replay
//! would show that they were not.

use bloomery_checkpoint::FloatType;

use crate::Trace;
use crate::report::{Check, Finding};

pub fn difference(reference: &Trace, engine: &Trace) -> Option<Finding> {
    if reference.ids != engine.ids {
        let at = reference.ids.iter().zip(&engine.ids).take_while(|(a, b)| a == b).count();
        let [ours, theirs] = [reference, engine].map(|trace| {
            let id = trace.ids.get(at).map_or("nothing".into(), u32::to_string);
            format!("{id} (of {} ids)", trace.ids.len())
        });
        let evidence = format!("at position {at} the reference has {ours} and the engine {theirs}");
        return Some(Finding::bare("input_ids", Check::Input, evidence));
    }

    let [ours, theirs] = [reference, engine]
        .map(|trace| trace.image.as_ref().map_or(&[][..], |image| &image.pixels));
    // Either side may have stored its pixels in 16 bits.
    let alike =
        |(a, b): &(&f32, &f32)| (*a - *b).abs() <= 2.0 * FloatType::Bf16.unit_roundoff() * a.abs();
    let evidence = match ours.len() - ours.iter().zip(theirs).filter(alike).count() {
        _ if ours.len() != theirs.len() => {
            format!("the reference has {} values and the engine {}", ours.len(), theirs.len())
        }
        0 => return None,
        count => format!("{count} of {} values differ", ours.len()),
    };
    Some(Finding::bare("pixel_values", Check::Input, evidence))
}
