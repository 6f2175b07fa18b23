//! Looks in two models' weights for an adapter that lies beneath the engine's rounding.

use bloomery_checkpoint::internal::Code;

use super::drift;
use crate::Result;
use crate::cause::native::low_rank_update;
use crate::replay::Replayer;
use crate::replay::native::NativeReplayer;
use crate::report::builder::ReportBuilder;
use crate::schema::{Check, Finding};

/// The healthy differences that leave each weight near its own value.
const PLAIN: [&str; 4] = ["precision", "quantization", "quantized-activations", "near-tied-router"];

/// Gives a drift that no stage shows its cause. A prompt may hardly wake an adapter, so a KL that is
/// merely unusual is a finding too, if the weights show one.
pub fn look_for(builder: &mut ReportBuilder, export: &NativeReplayer) -> Result<()> {
    let Some(source) = export.source else { return Ok(()) };
    let search = || low_rank_update::across_the_model(source, export.model);
    let drift = builder.report.findings.iter_mut().find(|finding| finding.check == Check::Drift);
    if let Some(finding) = drift {
        finding.cause = search()?;
        return Ok(());
    }
    let unusual = builder.report.logits.filter(|logits| logits.kl > drift::usual_kl(builder));
    let Some(logits) = unusual.filter(|_| !builder.has_findings()) else { return Ok(()) };
    // Coarser codes, codes made from codes, and any change of basis can give their errors leading terms of their own.
    let mut schemes = export.model.modules().iter().filter_map(|module| module.encoding.scheme());
    let is_plain = !source.is_quantized()
        && schemes.all(|scheme| scheme.code == Code::Fp8)
        && builder.report.healthy.iter().all(|healthy| PLAIN.contains(&healthy.id));
    if let Some(cause) = is_plain.then(search).transpose()?.flatten() {
        let evidence = format!(
            "every stage passes alone, but the logits' KL of {:.3} is unusual for FP8",
            logits.kl
        );
        let head = &export.stages()[export.bound.head()].name;
        let finding = Finding { cause: Some(cause), ..Finding::bare(head, Check::Drift, evidence) };
        builder.report.findings.push(finding);
    }
    Ok(())
}
