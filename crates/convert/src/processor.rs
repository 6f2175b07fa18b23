//! The files from which transformers builds an InternVL's processor.

use std::path::Path;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::Vision;
use bloomery_checkpoint::internal::json::{self, Object};
use serde_json::{Value, json};

use crate::{Plan, Result};

const FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
/// Pillow's number for bicubic resampling.
const BICUBIC: u32 = 3;

/// Whether the source's file `name` would mislead a loader of the output.
pub fn is_stale(name: &str, source: &Model, plan: &Plan) -> bool {
    FILES.contains(&name) && source.naming.model_type() != plan.model_type
}

/// Writes the processor's files, unless the source's own were carried into `out`.
pub fn write(vision: &Vision, out: &Path) -> Result<()> {
    if FILES.iter().any(|name| out.join(name).exists()) {
        return Ok(());
    }
    let state = |name: &str, values: Value| {
        let mut object: Object = json::read_if_present(&out.join(name))?.unwrap_or_default();
        json::state(&mut object, values);
        json::state(&mut object, json!({"processor_class": "InternVLProcessor"}));
        json::write(&out.join(name), &object)
    };
    let tiling = &vision.tiling;
    // Through text, so that 0.485 is not written as the f64 nearest to its f32.
    let short = |values: [f32; 3]| values.map(|x| x.to_string().parse::<f64>().unwrap_or(x.into()));
    let shared = json!({
        "size": {"height": tiling.size, "width": tiling.size},
        "resample": BICUBIC,
        "image_mean": short(tiling.mean),
        "image_std": short(tiling.std),
    });
    state(FILES[0], shared.clone())?;
    state(
        FILES[0],
        json!({
            "image_processor_type": "GotOcr2ImageProcessor",
            "crop_to_patches": true,
            "min_patches": tiling.min_tiles,
            "max_patches": tiling.max_tiles,
            "use_thumbnail": tiling.thumbnail,
        }),
    )?;
    state(FILES[1], json!({"image_seq_length": vision.tokens_per_tile()}))?;
    state(FILES[2], shared)?;
    state(FILES[2], json!({"video_processor_type": "InternVLVideoProcessor"}))?;
    if out.join("tokenizer.json").exists() {
        // The processor insists on a video token, though it never reaches the model.
        state(
            "tokenizer_config.json",
            json!({
                "start_image_token": Vision::START,
                "end_image_token": Vision::END,
                "context_image_token": Vision::CONTEXT,
                "video_token": "<video>",
            }),
        )?;
    }
    Ok(())
}
