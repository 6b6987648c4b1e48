//! Each parser alone, and the use of what it accepts. The first byte of an input picks the parser.

use std::io::Cursor;

use shardkeep::engine::array::{DType, byte_size};
use shardkeep::engine::format::codec::{Codec, Decoder, Encoder, OVERHEAD, Sample, patch};
use shardkeep::engine::format::lora_config::LoraConfig;
use shardkeep::engine::format::model_config::ModelConfig;
use shardkeep::engine::format::native::{
    AddedMetrics, FileName, Index, LocalName, Root, RunFile, SideFile, Summary,
};
use shardkeep::engine::format::ocdbt::{self, History, Manifest, Node, Reference};
use shardkeep::engine::format::recipe::Recipe;
use shardkeep::engine::format::zarr::{Inflater, Metadata, Version, has_note, with_note};
use shardkeep::engine::format::{
    RawArray, Signature, flax, jax_pytree, json, numpy, orbax, path, pytorch, safetensors, t5x, zip,
};
use shardkeep::engine::store::peer::{LARGEST_RANGE, requested_range};

use super::{clouds, seal};

type Parser = fn(&[u8]) -> Option<()>;

pub const PARSERS: [(&str, Parser); 38] = [
    ("root", root),
    ("index", index),
    ("tile", tile),
    ("manifest", manifest),
    ("node", node),
    ("zarr", |bytes| zarr(bytes).map(drop)),
    ("zarr attributes", zarr_attributes),
    ("chunk", chunk),
    ("orbax tree", orbax_tree),
    ("orbax notes", orbax_notes),
    ("safetensors", safetensors),
    ("safetensors index", |bytes| safetensors::Index::decode(bytes).ok().map(drop)),
    ("model file names", model_file_names),
    ("msgpack", msgpack),
    ("json", lenient_json),
    ("file name", |bytes| FileName::parse(str::from_utf8(bytes).ok()?).map(drop)),
    ("side file name", side_file_name),
    ("added metrics", added_metrics),
    ("npy", npy),
    ("npz", npz),
    ("pytorch", pytorch),
    ("jax pytree", jax_pytree),
    ("aws profile", clouds::aws_profile),
    ("aws keys", shardkeep::engine::store::fuzzing::aws_keys),
    ("google credentials", clouds::google_credentials),
    ("azure connection", clouds::azure_connection),
    ("error reply", clouds::error_reply),
    ("mapping", super::mapping::run),
    ("signature", |bytes| Signature::of("file", bytes).map(drop)),
    ("local path", local_path),
    ("run file", run_file),
    ("range", range),
    ("live record", super::live::record),
    ("live part", super::live::part),
    ("live name", super::live::name),
    ("adapter config", |bytes| LoraConfig::decode(bytes).ok().map(drop)),
    ("model config", model_config),
    ("recipe", recipe),
];

pub fn run(input: &[u8]) -> bool {
    let Some((&which, bytes)) = input.split_first() else { return false };
    PARSERS[usize::from(which) % PARSERS.len()].1(bytes).is_some()
}

fn root(body: &[u8]) -> Option<()> {
    let bytes = seal::root(body);
    let summary = Summary::decode(&bytes);
    let root = Root::decode(&bytes).ok()?;
    assert_eq!(summary.unwrap().notes, root.notes);
    assert_eq!(Root::decode(&root.encode().unwrap()).unwrap(), root);
    for (position, array) in root.manifest.arrays.iter().enumerate() {
        let (tiling, whole) = (root.manifest.tiling(position), array.info.region());
        let tiles: Vec<_> = tiling.overlapping(&whole).take(50).collect();
        for tile in &tiles {
            assert!(whole.contains(&tile.region) && (tile.writer as usize) < root.indexes.len());
            assert_eq!(tiling.region_of(tile.number).as_ref(), Some(&tile.region));
        }
        if tiles.len() < 50 {
            assert_eq!(tiles.iter().map(|tile| tile.region.len()).sum::<usize>(), whole.len());
            assert_eq!(tiling.edges().len(), array.info.shape.len());
        }
    }
    Some(())
}

fn side_file_name(bytes: &[u8]) -> Option<()> {
    let name = str::from_utf8(bytes).ok()?;
    SideFile::parse(name).map(|file| assert_eq!(file.name, name))
}

fn added_metrics(body: &[u8]) -> Option<()> {
    let added = AddedMetrics::decode(&seal::root(body)).ok()?;
    assert_eq!(AddedMetrics::decode(&added.encode().ok()?).unwrap(), added);
    Some(())
}

/// What a host serves to others must lie in a step's folder.
fn local_path(bytes: &[u8]) -> Option<()> {
    let path = str::from_utf8(bytes).ok()?;
    let file = path.strip_prefix(&format!("{}/", LocalName::of_file(path)?)).unwrap();
    assert!(!file.contains('/') && !file.starts_with('.'));
    Some(())
}

fn run_file(body: &[u8]) -> Option<()> {
    let mut run = RunFile::decode(&seal::root(body)).ok()?;
    run.remove(3, 5);
    assert_eq!(RunFile::decode(&run.encode().unwrap()).unwrap(), run);
    Some(())
}

fn range(bytes: &[u8]) -> Option<()> {
    let range = requested_range(str::from_utf8(bytes).ok()?)?;
    assert!((1..=LARGEST_RANGE).contains(&(range.end - range.start)));
    Some(())
}

fn model_config(bytes: &[u8]) -> Option<()> {
    let config = ModelConfig::decode(bytes).ok()?;
    assert!(config.blocks.as_flattened().iter().all(|&length| length > 0));
    config.quant_method.map(drop)
}

/// A recipe must mean the same once it is spelt out in full.
fn recipe(bytes: &[u8]) -> Option<()> {
    fn spell(recipe: &Recipe) -> String {
        match recipe {
            Recipe::Path(path) if path.contains('"') => path.clone(),
            Recipe::Path(path) => format!("\"{path}\""),
            Recipe::Merged(parts) => format!("merged({},{})", spell(&parts[0]), spell(&parts[1])),
            Recipe::Average(parts) => {
                let parts = parts.iter().map(|(weight, part)| format!("{weight}*{}", spell(part)));
                format!("average({})", Vec::from_iter(parts).join(","))
            }
        }
    }
    let text = spell(&Recipe::parse(str::from_utf8(bytes).ok()?).ok()??);
    assert_eq!(spell(&Recipe::parse(&text).unwrap().unwrap()), text);
    Some(())
}

fn index(bytes: &[u8]) -> Option<()> {
    let mut file = bytes.to_vec();
    let entry = seal::index(&mut file)?;
    let index = Index::decode(&file[..entry.header as usize], &entry).ok()?;
    for page in 0..index.page_count() {
        let range = index.page_range(page);
        for record in
            index.decode_page(page, &file[range.start as usize..range.end as usize]).ok()?
        {
            assert!(record.offset + u64::from(record.length) <= index.packs[record.pack as usize]);
            assert!(index.page_of(record.key).is_none_or(|page| page < index.page_count()));
        }
    }
    Some(())
}

/// A codec, the decoded length in two bytes, and the stored bytes.
fn tile(bytes: &[u8]) -> Option<()> {
    let (&[codec, low, high], stored) = bytes.split_first_chunk()?;
    let codec = Codec::ALL[usize::from(codec) % Codec::ALL.len()];
    let mut decoder = Decoder::default();
    let [mut tile, mut again] = [0, 255].map(|x| vec![x; u16::from_le_bytes([low, high]).into()]);
    if codec == Codec::Patch {
        return patched(stored, &tile);
    }
    decoder.decode(codec, stored, &mut tile).ok()?;
    decoder.decode(codec, stored, &mut again).unwrap();
    assert!(tile == again, "a byte of the tile was left as it was");

    let dtype = DType::ALL[stored.len() % DType::ALL.len()];
    tile.truncate(tile.len() / dtype.size() * dtype.size());
    let mut stored = vec![0; tile.len() + OVERHEAD];
    if let Some(length) = Encoder::default().planes(&tile, dtype, &mut stored) {
        again.truncate(tile.len());
        decoder.decode(Codec::Planes, &stored[..length], &mut again).unwrap();
        assert!(tile == again);
    }
    let window = Sample::of(&tile, dtype).window;
    if let Some(length) = window.and_then(|window| window.encode(&tile, &mut stored)) {
        let mut again = vec![255; tile.len()];
        decoder.decode(Codec::Window, &stored[..length], &mut again).unwrap();
        assert!(tile == again);
    }
    Some(())
}

/// A patch without its hash. Whatever it makes of `base`, the encoder must be able to make too.
fn patched(changes: &[u8], base: &[u8]) -> Option<()> {
    let (mut tile, mut again) = (base.to_vec(), base.to_vec());
    patch::apply(&seal::patch(changes), &mut tile).ok()?;
    let mut stored = vec![0; 3 * base.len() + 64];
    let length = patch::encode(base, &tile, changes[0].into(), &mut stored).unwrap();
    patch::apply(&stored[..length], &mut again).unwrap();
    assert!(tile == again);
    Some(())
}

fn manifest(body: &[u8]) -> Option<()> {
    let bytes = seal::envelope(ocdbt::MANIFEST_MAGIC, body);
    let (history, manifest) = (History::decode(&bytes), Manifest::decode(&bytes).ok()?);
    assert!(history.is_err() || history.unwrap().manifest == manifest);
    Some(())
}

fn node(body: &[u8]) -> Option<()> {
    let place = Reference { file: "p/d/0".into(), base: 2, offset: 0, length: 0 };
    let node = Node::decode(&seal::envelope(ocdbt::NODE_MAGIC, body), &place).ok()?;
    for (number, entry) in node.entries.iter().enumerate() {
        assert_eq!(node.locate(node.key(number)), Some(number));
        match entry {
            ocdbt::Entry::Inline(range) => assert!(range.end <= node.body.len()),
            ocdbt::Entry::Indirect(place) | ocdbt::Entry::Child { node: place, .. } => {
                assert!(place.file.starts_with("p/") && place.file.is_char_boundary(place.base));
                assert!(place.file.split('/').all(|part| part != ".."));
            }
        }
    }
    Some(())
}

fn zarr(bytes: &[u8]) -> Option<Metadata> {
    let decode = |version| Metadata::decode(version, bytes).ok();
    let metadata = decode(Version::V2).or_else(|| decode(Version::V3))?;
    let grid = metadata.grid();
    if let Some(last) = grid.count().checked_sub(1) {
        assert_eq!(grid.cell(last).shape(), &metadata.chunks[..]);
        assert!(!metadata.chunk_key(grid.cell(last).start()).is_empty());
    }
    assert!(metadata.fill_value.iter().all(|fill| fill.len() == metadata.dtype.size()));
    Some(metadata)
}

/// Adding the note must change nothing else.
fn zarr_attributes(bytes: &[u8]) -> Option<()> {
    for version in [Version::V2, Version::V3] {
        has_note(version, bytes);
        let noted = with_note(version, bytes).ok()?;
        assert!(has_note(version, &noted));
        let parse = |bytes| json::parse::<serde_json::Value>(bytes).unwrap();
        let changed = if version == Version::V3 { "attributes" } else { "shardkeep" };
        let [before, after] = [bytes, &noted].map(parse);
        let mut fields = before.as_object().unwrap().iter();
        assert!(fields.all(|(key, value)| key == changed || after[key] == *value));
    }
    Some(())
}

/// A folder's names, one on each line.
fn model_file_names(bytes: &[u8]) -> Option<()> {
    let names = str::from_utf8(bytes).ok()?.lines();
    let models = safetensors::Index::models(names, ".safetensors");
    for name in &models {
        assert!(name.contains(".safetensors"));
        assert!(safetensors::Index::part_count(name).is_none() || name.contains("-of-"));
    }
    (!models.is_empty()).then_some(())
}

/// An array's metadata, a zero byte, and what one of its keys holds: a chunk, or a shard of them.
fn chunk(bytes: &[u8]) -> Option<()> {
    let (document, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == 0)?);
    let (metadata, mut value) = (zarr(document)?, rest[1..].to_vec());
    let (length, inner) = (value.len() as u64, metadata.inner_chunks());
    let size = byte_size(inner, metadata.dtype.size()).filter(|&size| size <= 1 << 16)?;
    let ranges = match &metadata.sharding {
        None => vec![Some(0..length)],
        Some(sharding) => {
            let count = metadata.chunks.iter().zip(inner).map(|(a, b)| a / b).product();
            let range = sharding.index_range(count, length).ok()?;
            let index = &mut value[range.start as usize..range.end as usize];
            if sharding.index_crc32c {
                seal::crc32c(index);
            }
            let ranges = sharding.decode_index(index, length).ok()?;
            assert_eq!(ranges.len(), count);
            ranges
        }
    };
    let mut inflater = Inflater::default();
    ranges.into_iter().flatten().try_for_each(|range| {
        let stored = &value[range.start as usize..range.end as usize];
        let read = |stream: &mut dyn std::io::Read| stream.read_exact(&mut vec![0; size]);
        inflater.chunk(&metadata.encoding, stored, stored.len() as u64, size, read).ok()
    })
}

fn orbax_tree(bytes: &[u8]) -> Option<()> {
    let described = orbax::TreeMetadata::decode(bytes).ok()?;
    described.tree.validate(described.leaves.len()).unwrap();
    let mut count = 0;
    described.tree.map(&mut |_| count += 1);
    assert_eq!(count, described.leaves.len());
    Some(())
}

fn orbax_notes(bytes: &[u8]) -> Option<()> {
    if let Ok(index) = orbax::BackupIndex::decode(bytes) {
        assert!(index.copied.iter().chain(&index.kept).all(|name| path::is_inside(name)));
        assert!(orbax::BackupIndex::is_part(&index.copy_name(index.copied.len())));
    }
    let accepted = [
        orbax::StepMetadata::decode(bytes).is_ok(),
        orbax::metrics(bytes).is_ok(),
        orbax::Checksums::decode(bytes).is_ok_and(|found| found.is_some()),
        orbax::Checksums::decode(&[b"Committed by Shardkeep\n", bytes].concat()).is_ok(),
        orbax::decode_key_implementations(bytes).is_ok(),
        !orbax::decode_shardings(bytes).is_empty(),
    ];
    accepted.contains(&true).then_some(())
}

fn assert_inside(array: &RawArray, file: &[u8]) {
    let parts = array.parts.iter().map(|part| file[part.start as usize..part.end as usize].len());
    let size = parts.sum::<usize>();
    assert!(size == array.info.nbytes() || array.info.as_unreadable().is_some());
}

fn safetensors(file: &[u8]) -> Option<()> {
    let size = file.len() as u64;
    let range = safetensors::Header::range(file, size).ok()?;
    let header = safetensors::Header::decode(&file[8..range.end as usize], size).ok()?;
    header.tensors.iter().for_each(|(_, array)| assert_inside(array, file));
    Some(())
}

fn msgpack(file: &[u8]) -> Option<()> {
    let document = flax::Document::decode(Cursor::new(file), file.len() as u64).ok()?;
    document.arrays.iter().for_each(|array| assert_inside(array, file));
    document.tree.walk(&mut |_, node| {
        if let Ok(spec) = t5x::Spec::decode(node) {
            assert!(t5x::Spec::is_one(node) && path::is_inside(&spec.path));
        }
        true
    });
    Some(())
}

/// The elements of an array, which must lie within `file`, unless they are many.
fn decode_elements(array: &numpy::EncodedArray, file: &[u8]) -> Option<()> {
    let stored = &file[array.range.start as usize..array.range.end as usize];
    let Metadata { shape, dtype, encoding, .. } = &array.metadata;
    let size = byte_size(shape, dtype.size()).filter(|&size| size <= 1 << 16)?;
    let read = |stream: &mut dyn std::io::Read| stream.read_exact(&mut vec![0; size]);
    Inflater::default().chunk(encoding, stored, stored.len() as u64, size, read).ok()
}

fn npy(file: &[u8]) -> Option<()> {
    let sequence = numpy::Sequence::decode(&file, file.len() as u64).ok()?;
    assert_eq!(sequence.arrays.last().unwrap().range.end, file.len() as u64);
    sequence.arrays.iter().try_for_each(|array| decode_elements(array, file))
}

fn npz(file: &[u8]) -> Option<()> {
    let archive = zip::Archive::open(&file, file.len() as u64).ok()?;
    archive.members(zip::Member::name).ok()?.iter().try_for_each(|member| {
        match archive.content(member).ok()? {
            numpy::npz::Content::Array(array) => decode_elements(&array, file),
            numpy::npz::Content::Unreadable(_) => Some(()),
        }
    })
}

/// Every slab of a tensor must lie within its storage, and that within the file.
fn pytorch(file: &[u8]) -> Option<()> {
    let size = file.len() as u64;
    let document = pytorch::Document::decode(&file, size).ok()??;
    let starts = pytorch::locate(&document.storages, &file, size).ok()?;
    for leaf in &document.leaves {
        let pytorch::Leaf::Array { layout, place, .. } = leaf else { continue };
        let bytes = match *place {
            pytorch::Place::Pickle(ref bytes) => &bytes[..],
            pytorch::Place::Storage { storage, offset } => {
                let length = document.storages[storage].length as usize;
                &file[starts[storage] as usize..][..length][offset as usize..]
            }
        };
        let slabs = layout.slabs();
        if let Some(slab) = &slabs.count().checked_sub(1).map(|last| slabs.cell(last)) {
            let range = layout.range(slab);
            assert_eq!(range.end, layout.span());
            let stored = &bytes[range.start as usize..range.end as usize];
            layout.decode(slab, stored, &mut vec![0; slab.len() * layout.dtype.size()]);
        }
    }
    Some(())
}

fn jax_pytree(bytes: &[u8]) -> Option<()> {
    jax_pytree::decode(bytes).ok()?.validate(usize::MAX).unwrap();
    Some(())
}

/// What is strict JSON, and has no long number, must mean the same.
fn lenient_json(bytes: &[u8]) -> Option<()> {
    json::find_typo(bytes);
    let lenient = json::parse::<serde_json::Value>(bytes);
    let spelt_out = json::spell_out_surrogates(bytes);
    let data = json::Data::decode(bytes);
    if lenient.is_ok() {
        assert_eq!(spelt_out, bytes);
        assert!(data.iter().all(|data| data.others.is_empty()));
    }
    let has_long_number = bytes.windows(19).any(|run| run.iter().all(u8::is_ascii_digit));
    if let (Ok(strict), false) =
        (serde_json::from_slice::<serde_json::Value>(bytes), has_long_number)
    {
        assert_eq!(lenient.as_ref().unwrap(), &strict);
    }
    json::to_tree(&lenient.ok()?).ok()?.validate(0).unwrap();
    Some(())
}
