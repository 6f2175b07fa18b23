//! The files that hold the weights, and the names in them.

use std::fs;

use serde_json::json;

use super::{is_refused, logits, one_float, reads_as, renamed, same_as};
use crate::support::{Scratch, bloomery, fixture, read_tensors};

const SHARDED: &str = "llama-tied-rope3";
const INDEX: &str = "model.safetensors.index.json";
const SHARD: &str = "model-00002-of-00003.safetensors";
const PICKLE: &str = "pytorch_model-00001-of-00002.bin";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn edit_file(name: &str, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Scratch {
    let model = Scratch::copy_of(name);
    let mut bytes = fs::read(model.file(file)).unwrap();
    edit(&mut bytes);
    fs::write(model.file(file), bytes).unwrap();
    model
}

/// The fixture's logits are checked against transformers' with the other expectations.
#[test]
fn stacked_experts_are_split() {
    let out = Scratch::new();
    bloomery!("convert", fixture("mixtral-stacked"), out).exits(0);
    let stacked = read_tensors(&fixture("mixtral-stacked/model.safetensors"));
    let gate_up = &stacked["model.layers.1.mlp.experts.gate_up_proj"].data;
    let split = read_tensors(&out.file("model.safetensors"));
    let last_up = &split["model.layers.1.block_sparse_moe.experts.2.w3.weight"];
    assert_eq!(last_up.shape, [24, 32]);
    assert!(gate_up.ends_with(&last_up.data));
}

#[test]
fn mixtral_experts_may_have_the_names_that_gptqmodel_gives_them() {
    let model = Scratch::new();
    let run = bloomery!(
        "convert",
        fixture("mixtral-stacked"),
        model,
        "--to=gptq",
        "--quantize=W4A16",
        "--group-size=8"
    );
    assert!(run.exits(0).stderr.contains("names of its own"));
    let clean = logits(&model).0;
    let pairs =
        [("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")];
    let rename = |name| pairs.iter().fold(name, |name: String, (from, to)| name.replace(from, to));
    let model = model.with_weights(|tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, t)| (rename(name), t)).collect();
    });
    assert!(logits(&model).0 == clean);
}

#[test]
fn data_may_lie_at_an_unaligned_offset() {
    for name in ["llama-bias-linear", "gptq-v2-act-order", "ct-w4a16-asym"] {
        let model = edit_file(name, "model.safetensors", |bytes| {
            let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
            bytes.insert(8 + header as usize, b' ');
            bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
        });
        reads_as(&model, name, &[]);
    }
}

/// Its tensors are strided and share storages, and are checked with the other expectations.
#[test]
fn pickles_alone_are_read_and_convert_to_safetensors() {
    let out = Scratch::new();
    bloomery!("convert", fixture("ct-pickled"), out).exits(0);
    assert!(out.file("model.safetensors").exists() && !out.file(PICKLE).exists());
    reads_as(&out, "ct-pickled", &[]);
}

#[test]
fn a_pickle_that_names_anything_else_is_refused() {
    let model = edit_file("ct-pickled", PICKLE, |bytes| {
        let (known, other) = (b"collections\nOrderedDict", b"collections\ndefaultdict");
        let at = bytes.windows(known.len()).position(|window| window == known).unwrap();
        bytes[at..][..other.len()].copy_from_slice(other);
    });
    is_refused(&model, &[PICKLE, "`collections.defaultdict`", "nothing was run"]);
}

#[test]
fn macos_companions_are_ignored() {
    let model = Scratch::copy_of(SHARDED);
    for name in [SHARD, "model.safetensors", "config.json"] {
        fs::write(model.file(&format!("._{name}")), b"\0\x05\x16\x07").unwrap();
    }
    reads_as(&model, SHARDED, &[]);
    bloomery!("convert", model, model.path("out")).exits(0);
    assert!(!model.path("out/._config.json").exists());
}

#[test]
fn a_stale_index_beside_one_complete_set_earns_a_warning() {
    let stale = json!({"weight_map": {EMBEDDING: "model-00001-of-00007.safetensors"}}).to_string();
    for name in [SHARDED, "llama"] {
        let model = Scratch::copy_of(name);
        fs::write(model.file(INDEX), &stale).unwrap();
        reads_as(&model, name, &["warning", INDEX]);
    }
    let model = Scratch::copy_of(SHARDED);
    fs::remove_file(model.file(INDEX)).unwrap();
    reads_as(&model, SHARDED, &["warning", INDEX]);
}

#[test]
fn a_missing_shard_or_tensor_is_named() {
    let model = Scratch::copy_of(SHARDED);
    fs::remove_file(model.file(SHARD)).unwrap();
    is_refused(&model, &[SHARD, "is missing"]);
    fs::remove_file(model.file(INDEX)).unwrap();
    is_refused(&model, &[SHARD, "is missing"]);

    let model = Scratch::copy_of(SHARDED)
        .with_json(INDEX, |index| index["weight_map"][HEAD] = json!(SHARD));
    is_refused(&model, &[SHARD, "lacks `lm_head.weight`"]);
}

#[test]
fn safetensors_are_preferred_to_pickles_and_nothing_is_merged() {
    let model = Scratch::copy_of("llama");
    fs::copy(fixture("gptq-v1-sym/model.safetensors"), model.file("consolidated.safetensors"))
        .unwrap();
    fs::copy(fixture("ct-pickled").join(PICKLE), model.file("pytorch_model.bin")).unwrap();
    reads_as(
        &model,
        "llama",
        &["read model.safetensors, and not consolidated.safetensors, pytorch_model.bin"],
    );

    let model = Scratch::copy_of("ct-pickled");
    fs::copy(fixture("llama/model.safetensors"), model.file("consolidated.safetensors")).unwrap();
    reads_as(&model, "ct-pickled", &[PICKLE, "not consolidated.safetensors"]);
}

#[test]
fn an_lfs_pointer_or_a_cut_download_says_how_to_fetch_the_file() {
    for (name, file) in [("llama", "model.safetensors"), ("ct-pickled", PICKLE)] {
        let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
        is_refused(
            &edit_file(name, file, |bytes| *bytes = pointer.into()),
            &[file, "git lfs pull"],
        );
        for kept in [0, 5, 20_000] {
            is_refused(
                &edit_file(name, file, |bytes| bytes.truncate(kept)),
                &[file, "cut off", "download"],
            );
        }
    }
}

#[test]
fn training_prefixes_are_stripped_and_reported() {
    let renames: [fn(&str) -> String; 4] = [
        |name| format!("_orig_mod.{name}"),
        |name| format!("module._orig_mod.module.{name}"),
        |name| name.replace(".self_attn", "._orig_mod.self_attn"),
        |name| name.trim_start_matches("model.").into(),
    ];
    for rename in renames {
        reads_as(&renamed("gptq-v1-mixed", rename), "gptq-v1-mixed", &["prefix"]);
    }
}

#[test]
fn keys_that_collide_without_their_prefixes_are_refused() {
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        tensors.insert("module.model.norm.weight".into(), tensors["model.norm.weight"].clone());
    });
    is_refused(&model, &["twice", "`module.model.norm.weight`"]);
}

#[test]
fn an_adapter_that_is_not_merged_is_refused() {
    is_refused(
        &renamed("llama", |name| name.replace("q_proj", "q_proj.base_layer")),
        &["not merged"],
    );
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        tensors.insert("model.layers.0.self_attn.q_proj.lora_A.default.weight".into(), one_float());
    });
    is_refused(&model, &["lora_A", "not merged"]);
}

#[test]
fn a_tied_pair_may_be_stored_under_either_name_or_both() {
    let tied = || {
        Scratch::copy_of("llama").with_config(|config| config["tie_word_embeddings"] = json!(true))
    };
    reads_as(&tied(), "llama", &["a different head is stored"]);

    let both = || tied().with_weights(|t| drop(t.insert(HEAD.into(), t[EMBEDDING].clone())));
    let [embedding, head] =
        [HEAD, EMBEDDING].map(|other| both().with_weights(|t| drop(t.remove(other))));
    let widened = both().with_weights(|tensors| {
        let head = tensors.get_mut(HEAD).unwrap();
        head.set_floats(safetensors::Dtype::F32, &head.floats());
    });
    assert!(!logits(&widened).1.contains("warning"));
    for model in [both(), head] {
        assert!(!same_as(&model, &embedding, &[]).contains("warning"));
    }
}

#[cfg(unix)]
#[test]
fn a_read_only_source_of_links_with_an_awkward_path_converts() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let blobs = Scratch::copy_of("llama");
    let (source, out) = (blobs.path("mon modèle 東京"), blobs.path("sortie é 1"));
    fs::create_dir(&source).unwrap();
    for name in fs::read_dir(blobs.file("")).unwrap().map(|entry| entry.unwrap().file_name()) {
        symlink(std::path::Path::new("../model").join(&name), source.join(&name)).unwrap();
        fs::set_permissions(source.join(name), PermissionsExt::from_mode(0o444)).unwrap();
    }
    fs::set_permissions(&source, PermissionsExt::from_mode(0o555)).unwrap();
    let run = bloomery!("convert", source, out);
    fs::set_permissions(&source, PermissionsExt::from_mode(0o755)).unwrap();
    run.exits(0);
    let tokenizer = out.join("tokenizer.json").symlink_metadata().unwrap();
    assert!(tokenizer.is_file() && !tokenizer.permissions().readonly());
    assert!(logits(out).0 == logits(fixture("llama")).0);
}

/// Mounting needs privileges, so this checks what a mount point needs: the folder is never
/// replaced, and nothing is written beside it, on the other filesystem.
#[cfg(unix)]
#[test]
fn the_output_folder_may_be_a_mount_point() {
    use std::os::unix::fs::MetadataExt;
    let out = Scratch::new();
    fs::create_dir_all(out.file("lost+found")).unwrap();
    let identity = || {
        let (own, parent) = (out.file("").metadata().unwrap(), out.path("").metadata().unwrap());
        (own.ino(), parent.modified().unwrap())
    };
    let before = identity();
    bloomery!("convert", fixture("llama"), out).exits(0);
    bloomery!("convert", fixture("awq-llama"), out, "--force").exits(0);
    assert_eq!(identity(), before);
    reads_as(&out, "awq-llama", &[]);
}
