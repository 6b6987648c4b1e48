//! Sound inputs to mutate: the golden checkpoints, and small ones in the other formats.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::json;
use shardkeep::engine::array::{DType, Region, View};
use shardkeep::engine::format::Hash;
use shardkeep::engine::format::codec::{Encoder, OVERHEAD, Sample};
use shardkeep::engine::format::native::{ROOT, SaveId};
use shardkeep::engine::format::ocdbt::{self, Config, History, NewFile, Value, encode_tree};
use shardkeep::engine::format::orbax::{
    BACKUP, BackupIndex, COMMIT_MARKER, Checksums, STEP_METADATA,
};
use shardkeep::engine::format::zarr::{ChunkEncoder, Effort, Elements, Metadata, Version};

use super::folder::{Files, pack, unpack};
use super::parsers::{PARSERS, run};
use super::seal;

/// Inputs of the target `folder`.
pub fn folders(golden: &Path) -> Vec<Vec<u8>> {
    let paths =
        ["v1/0", "v2/2", "orbax/0.4.8/aggregated", "orbax/0.6.4/files", "orbax/0.11.5/run/7"];
    let mut folders = Vec::from(paths.map(|path| files_in(&golden.join(path), "")));
    folders.extend(zarr_documents().map(zarr));
    folders.push(database(zarr(zarr_documents().next().unwrap())));
    folders.push(vec![("model.msgpack".into(), msgpack())]);
    folders.push(t5x());
    folders.extend([our_orbax_step(), half_replaced_step()]);
    folders.extend(
        ["npz", "equinox", "jax", "flax"]
            .map(|name| files_in(&golden.join("samples").join(name), "")),
    );
    // The older layout has no checksums, so mutations reach its pickle.
    let pytorch = golden.join("../pytorch");
    folders.push(files_in(&pytorch.join("parts"), ""));
    for name in ["views.pt", "views.old.pt", "training.old.pt", "training.5.pt"] {
        folders.push(vec![(name.into(), fs::read(pytorch.join(name)).unwrap())]);
    }
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}}).to_string();
    folders.push(vec![
        ("model.safetensors.index.json".into(), index.into()),
        ("1.safetensors".into(), safetensors()),
    ]);
    folders.iter().map(pack).collect()
}

const RUN_FILE: &[u8] = br#"{"version": 1, "id": 7, "epoch": 2, "has_local_steps": true,
    "removals": [{"epoch": 1, "first": 4, "last": 4}, {"epoch": 2, "first": 9, "last": 900}]}"#;

const ADAPTER_CONFIG: &[u8] =
    br#"{"peft_type": "LORA", "r": 4, "lora_alpha": 8.5, "use_dora": false,
    "use_rslora": true, "rank_pattern": {"^h.0.(q|v)": 2}, "init_lora_weights": "gaussian"}"#;
const MODEL_CONFIG: &[u8] = br#"{"architectures": ["LlamaForCausalLM"], "quantization_config": {
    "quant_method": "fp8", "weight_block_size": [2, 128],
    "config_groups": {"0": {"weights": {"group_size": 32}}}}}"#;
const RECIPE: &[u8] = br#"average(run/1, 0.5 * merged(hf://a/b, "lora (2)"), 3*average(c))"#;

/// Inputs of the target `parsers`: the parts of `folders`, each for the parsers that accept it.
pub fn parsers(folders: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let lenient_json = br#"[NaN, -Infinity, 1180591620717411303425, {"\"": 1e3}]"#;
    let mut parts = vec![tile(), lenient_json.into(), b"\x93NUMPY\x01\0".into()];
    parts.extend([window(), PATCH.into()]);
    parts.push(br#"{"metrics": {"loss": 0.25, "count": 12, "big": {"int": "0x1f"}}}"#.into());
    for end in ["7-00000000000000ab.metrics", "00000000000000cd-12-00000000000000ef.hold"] {
        parts.push(format!("{:032x}-{end}", 0x1234).into());
    }
    parts.push(format!("40-{0:016x}-{0:016x}-2-{0:032x}/{0:032x}-p3-0.pack", 0x1234).into());
    parts.extend([RUN_FILE.into(), b"bytes=4096-8191".into()]);
    parts
        .push(br#"{"attributes": {"shardkeep": {"stores_every_chunk": true}, "low": NaN}}"#.into());
    parts.push(b"m.safetensors.index.fp16.json\nm.fp16-1-of-2.safetensors".into());
    parts.extend([ADAPTER_CONFIG, MODEL_CONFIG, RECIPE].map(Vec::from));
    parts.extend(super::live::seeds());
    parts.extend(super::mapping::SEEDS.map(Vec::from));
    parts.extend(super::clouds::SEEDS.map(Vec::from));
    for files in folders.iter().map(|folder| unpack(folder)) {
        parts.push([&files[0].1[..], &[0], &files.get(1).unwrap_or(&files[0]).1].concat());
        for (name, bytes) in files {
            let bodies = seal::envelopes(&bytes).into_iter();
            parts.extend(bodies.map(|range| bytes[range.start + 12..range.end - 4].to_vec()));
            parts.extend([name.into(), bytes]);
        }
    }
    parts.sort();
    parts.dedup();
    let for_each_parser =
        |part| (0..PARSERS.len() as u8).map(move |which| [&[which][..], part].concat());
    parts.iter().map(Vec::as_slice).flat_map(for_each_parser).filter(|input| run(input)).collect()
}

/// A step with a JSON item, whose marker lists its hash, and Grain's item from two processes.
fn our_orbax_step() -> Files {
    let marker = |name: &str, contents: &[u8]| {
        let mut checksums = Checksums::default();
        checksums.add(name, contents);
        checksums.encode()
    };
    let step = br#"{"item_handlers": {"config": "JsonHandler", "data": "CheckpointHandler"},
        "custom_metadata": {"note": [1.5, null]}}"#;
    let state = br#"{"next_index": 7}"#;
    vec![
        (STEP_METADATA.into(), step.into()),
        (COMMIT_MARKER.into(), marker(STEP_METADATA, step)),
        ("config/data.json".into(), state.into()),
        (format!("config/{COMMIT_MARKER}"), marker("data.json", state)),
        ("data/process_0-of-2.json".into(), state.into()),
        ("data/process_1-of-2.json".into(), state.into()),
        (format!("data/{COMMIT_MARKER}"), Checksums::default().encode()),
    ]
}

/// The same step, once a save that replaces it in a bucket has moved its files to a backup.
fn half_replaced_step() -> Files {
    let (copied, contents): (Vec<_>, Vec<_>) = our_orbax_step().into_iter().unzip();
    let index = BackupIndex { id: SaveId(Hash(7)), copied, kept: Vec::new() };
    let copies = (0..).map(|position| index.copy_name(position)).zip(contents);
    copies.chain([(BACKUP.into(), index.encode().unwrap())]).collect()
}

fn files_in(folder: &Path, prefix: &str) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = format!("{prefix}{}", entry.file_name().display());
        match fs::read(entry.path()) {
            Ok(bytes) if name == ROOT => files.push((name, bytes[seal::root(b"").len()..].into())),
            Ok(bytes) => files.push((name, bytes)),
            Err(_) => files.extend(files_in(&entry.path(), &format!("{name}/"))),
        }
    }
    files.sort();
    files
}

/// The codec, a tile of 600 bytes, and two changes to words of two bytes.
const PATCH: &[u8] = &[4, 0x58, 2, 2, 1, 6, 0xc8, 1, 1];

fn window() -> Vec<u8> {
    let word = |i: u16| if i.is_multiple_of(50) { i } else { 0x3c00 + i * 37 % 0x300 };
    let tile: Vec<_> = (0..1030).map(word).flat_map(u16::to_le_bytes).collect();
    let (window, mut stored) = (Sample::of(&tile, DType::BFloat16).window.unwrap(), tile.clone());
    let length = window.encode(&tile, &mut stored).unwrap();
    [&[3][..], &(tile.len() as u16).to_le_bytes(), &stored[..length]].concat()
}

fn tile() -> Vec<u8> {
    let tile: Vec<_> = (0..300u32).flat_map(|i| (i * i % 7 * 0x0100_0001).to_le_bytes()).collect();
    let mut stored = vec![0; tile.len() + OVERHEAD];
    let length = Encoder::default().planes(&tile, DType::Float32, &mut stored).unwrap();
    [&[2][..], &(tile.len() as u16).to_le_bytes(), &stored[..length]].concat()
}

fn zarr_documents() -> impl Iterator<Item = (Version, serde_json::Value)> {
    let v2 = |(compressor, order, dtype)| {
        let document = json!({"zarr_format": 2, "shape": [5, 30], "chunks": [4, 20], "dtype": dtype,
            "compressor": compressor, "fill_value": 7, "order": order, "filters": null});
        (Version::V2, document)
    };
    let v3 = |codecs| {
        let document = json!({"zarr_format": 3, "node_type": "array", "shape": [5, 30],
            "data_type": "float16", "fill_value": "NaN", "codecs": codecs,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 20]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}}});
        (Version::V3, document)
    };
    let bytes = json!({"name": "bytes", "configuration": {"endian": "little"}});
    let shards = |codecs, location| {
        json!([{"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 10],
            "codecs": codecs, "index_codecs": [bytes, "crc32c"], "index_location": location}}])
    };
    let transpose = json!({"name": "transpose", "configuration": {"order": [1, 0]}});
    let old = [
        (json!(null), "C", "<u2"),
        (json!({"id": "zlib"}), "F", ">i2"),
        (json!({"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}), "C", "<f2"),
    ];
    let new = [
        json!([transpose, bytes, "gzip", "crc32c"]),
        shards(json!([bytes, "zstd"]), "end"),
        shards(json!([bytes]), "start"),
    ];
    old.map(v2).into_iter().chain(new.map(v3))
}

/// The metadata, then all chunks but the last.
fn zarr((version, document): (Version, serde_json::Value)) -> Files {
    let document = document.to_string().into_bytes();
    let metadata = Metadata::decode(version, &document).unwrap();
    let (effort, grid) = (Effort::of(&document, metadata.dtype).unwrap(), metadata.grid());
    let bytes: Vec<_> = (0..300).map(|i| (i / 16) as u8).collect();
    let view = View::contiguous(Region::whole(&metadata.shape), metadata.dtype);
    let mut files = vec![(version.file().to_owned(), document)];
    for chunk in (0..grid.count() - 1).map(|number| grid.cell(number)) {
        let (pieces, mut stored) = (&[(&view, &bytes[..])], Vec::new());
        let elements = Elements { metadata: &metadata, effort: &effort, pieces, cast: None };
        ChunkEncoder::default().encode(elements, &chunk, &mut stored).unwrap();
        files.push((metadata.chunk_key(chunk.start()), stored));
    }
    files
}

/// `files` under two prefixes, in small nodes that are not compressed.
fn database(files: Files) -> Files {
    let settings =
        r#"{"compression": null, "max_decoded_node_bytes": 300, "max_inline_value_bytes": 150}"#;
    let config = Config::from_json(settings, [1; 16]).unwrap();
    let mut values = BTreeMap::new();
    for (prefix, (name, bytes)) in
        ["a", "a.b"].iter().flat_map(|p| files.iter().map(move |f| (p, f)))
    {
        values.insert(format!("{prefix}/{name}").into_bytes(), Value::Bytes(bytes.clone()));
    }
    let mut file = NewFile { name: "d/0".into(), bytes: Vec::new() };
    let version = encode_tree(values, &config, &mut file);
    let manifest = History::new(config).add(version, 1, Vec::new(), &mut file).unwrap();
    vec![(ocdbt::MANIFEST.into(), manifest), ("d/0".into(), file.bytes)]
}

/// An array in two chunks, a scalar, a complex number, a tuple and plain values.
fn msgpack() -> Vec<u8> {
    let array = b"\xc7\x0e\x01\x93\x91\x03\xa5uint8\xc4\x03abc";
    let parts: [&[u8]; 8] = [
        b"\x85\xa1a\x83\xb9__msgpack_chunked_array__\xc3\xa5shape\x82\xa10\x02\xa11\x03",
        b"\xa6chunks\x82\xa10",
        array,
        b"\xa11",
        array,
        b"\xa1s\xc7\x0b\x03\x93\x90\xa5uint8\xc4\x01x\xa1t\xd5\x04\x91\xc0",
        b"\xa1c\xc7\x0b\x02\x92\xca\x3f\x80\0\0\xca\x40\0\0\0",
        b"\x07\x94\xd1\xff\0\xcf\xff\0\0\0\0\0\0\0\xc4\x01b\xd9\x01s",
    ];
    parts.concat()
}

fn t5x() -> Files {
    let parts: [&[u8]; 4] = [
        b"\x82\xa7version\x03\xa9optimizer\x81\xa1w\x83\xa6driver\xa4zarr",
        b"\xa7kvstore\x82\xa6driver\xa4file\xa4path\xa2w/",
        b"\xa8metadata\x81",
        b"\xa5shape\x92\x05\x1e",
    ];
    let array = zarr(zarr_documents().next().unwrap()).into_iter();
    let array = array.map(|(name, bytes)| (format!("w/{name}"), bytes));
    array.chain([("checkpoint".into(), parts.concat())]).collect()
}

fn safetensors() -> Vec<u8> {
    let header = json!({
        "__metadata__": {"format": "flax"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "I32", "shape": [], "data_offsets": [12, 16]},
    });
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[1; 16]].concat()
}
