//! Finds the weights of a Hugging Face folder: one file, or shards with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use super::Store;
use crate::config::Config;
use crate::{Error, Result, json};

const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// Whether a file of this name holds or indexes weights, in any container.
pub fn is_weights_file(name: &str) -> bool {
    const ENDINGS: [&str; 10] =
        ["safetensors", "bin", "pt", "pth", "gguf", "onnx", "onnx_data", "h5", "msgpack", "ckpt"];
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    name.rsplit_once('.').is_some_and(|(_, ending)| ENDINGS.contains(&ending))
}

/// The tensors of a folder, and the files that they came from.
pub fn open_folder(folder: &Path, warnings: &mut Vec<String>) -> Result<(Store, Vec<PathBuf>)> {
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    // transformers looks in this order too.
    if single.exists() {
        if index.exists() {
            warnings.push(format!("read {SINGLE}, and not the shards that {INDEX} lists"));
        }
        return Ok((Store::open_safetensors(&single)?.0, vec![single]));
    }
    if !index.exists() {
        let hint = "copy or download the weights into it; only safetensors weights are read";
        return Err(Error::file(folder, format!("has no {SINGLE} and no {INDEX}"), hint));
    }

    let weight_map = weight_map(&index)?;
    let mut store = Store::default();
    let mut files = vec![index];
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        let path = folder.join(shard);
        if !path.exists() {
            let hint = "download or copy that shard again";
            return Err(Error::file(&path, format!("is missing, though {INDEX} names it"), hint));
        }
        store.merge(Store::open_safetensors(&path)?.0)?;
        files.push(path);
    }
    match weight_map.iter().find(|(name, _)| store.spec(name).is_none()) {
        None => Ok((store, files)),
        Some((name, shard)) => Err(Error::file(
            &folder.join(shard),
            format!("lacks `{name}`, which {INDEX} places there"),
            "the shards and the index come from different saves; download them again",
        )),
    }
}

/// The file names that an index lists.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    Ok(weight_map(index)?.into_values().collect())
}

fn weight_map(index: &Path) -> Result<BTreeMap<String, String>> {
    let map: BTreeMap<String, String> =
        Config::new(&json::read(index)?, INDEX).required("weight_map")?;
    let inside =
        |file: &str| Path::new(file).components().all(|c| matches!(c, Component::Normal(_)));
    match map.values().find(|file| !inside(file)) {
        None => Ok(map),
        Some(file) => Err(Error::file(
            index,
            format!("points outside its folder, to `{file}`"),
            "shards must lie beside their index",
        )),
    }
}
