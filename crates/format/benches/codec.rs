//! The size and the speed of the float codecs, on one core.
//!
//! `cargo bench --bench codec -- /path/to/model.safetensors` takes a model's weights, in tiles of
//! 1 MiB. Without a path it makes up 256 MiB of bell-shaped bfloat16 values.

use std::error::Error;
use std::time::Instant;

use shardkeep_array::DType;
use shardkeep_format::Hash;
use shardkeep_format::codec::{Codec, Decoder, Encoder, OVERHEAD, Sample};
use shardkeep_format::safetensors::Header;

const TILE: usize = 1 << 20;
const ROUNDS: usize = 5;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Tile<'a> = (&'a [u8], DType);

fn main() -> Result<()> {
    let path = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let bytes = path.as_ref().map_or_else(|| Ok(made_up_weights()), std::fs::read)?;
    let tensors = match path {
        Some(_) => tensors_of(&bytes)?,
        None => vec![(&bytes[..], DType::BFloat16)],
    };
    let tiles: Vec<_> = (tensors.into_iter())
        .flat_map(|(bytes, dtype)| bytes.chunks(TILE).map(move |tile| (tile, dtype)))
        .collect();
    println!("| Codec | Size | Encode, GB/s | Decode, GB/s |\n|---|---|---|---|");
    for codec in [Codec::Raw, Codec::Window, Codec::Planes] {
        measure(codec, &tiles)?;
    }
    Ok(())
}

fn tensors_of(file: &[u8]) -> Result<Vec<Tile<'_>>> {
    let range = Header::range(file, file.len() as u64)?;
    let header =
        Header::decode(&file[range.start as usize..range.end as usize], file.len() as u64)?;
    let tensors = header.tensors.iter().flat_map(|(_, array)| {
        let parts = array.parts.iter();
        parts.map(|part| (&file[part.start as usize..part.end as usize], array.info.dtype))
    });
    Ok(tensors.collect())
}

fn made_up_weights() -> Vec<u8> {
    let weight = |i: u32| {
        let uniform = Hash::of(&i.to_le_bytes()).0.to_le_bytes().map(f32::from);
        let value = (uniform.iter().sum::<f32>() - 2040.0) * 7e-5;
        ((value.to_bits() >> 16) as u16).to_le_bytes()
    };
    (0..128 << 20).flat_map(weight).collect()
}

/// As in a save, a tile that the codec cannot shorten is copied.
fn encode(
    codec: Codec,
    (tile, dtype): Tile<'_>,
    encoder: &mut Encoder,
    out: &mut [u8],
) -> (Codec, usize) {
    let length = match codec {
        Codec::Window => Sample::of(tile, dtype).window.and_then(|window| window.encode(tile, out)),
        Codec::Planes => encoder.planes(tile, dtype, out),
        _ => None,
    };
    length.map(|length| (codec, length)).unwrap_or_else(|| {
        out[..tile.len()].copy_from_slice(tile);
        (Codec::Raw, tile.len())
    })
}

/// Each tile comes from main memory and goes to one buffer, as in a save or a load.
fn measure(codec: Codec, tiles: &[Tile<'_>]) -> Result<()> {
    let mut encoder = Encoder::default();
    let mut decoder = Decoder::default();
    let mut out = vec![0; TILE + OVERHEAD];
    let mut stored = Vec::new();
    for &(tile, dtype) in tiles {
        let (codec, length) = encode(codec, (tile, dtype), &mut encoder, &mut out);
        let bytes = out[..length].to_vec();
        decoder.decode(codec, &bytes, &mut out[..tile.len()])?;
        assert!(out[..tile.len()] == *tile, "a tile came back changed");
        stored.push((codec, bytes, tile.len()));
    }
    let encoding = median_seconds(|| {
        for &tile in tiles {
            std::hint::black_box(encode(codec, tile, &mut encoder, &mut out));
        }
        Ok(())
    })?;
    let decoding = median_seconds(|| {
        for (codec, bytes, size) in &stored {
            decoder.decode(*codec, bytes, std::hint::black_box(&mut out[..*size]))?;
        }
        Ok(())
    })?;
    let size = tiles.iter().map(|(tile, _)| tile.len()).sum::<usize>() as f64;
    let share = stored.iter().map(|(_, bytes, _)| bytes.len()).sum::<usize>() as f64 / size;
    let [encoding, decoding] = [encoding, decoding].map(|seconds| size / 1e9 / seconds);
    println!("| {codec:?} | {share:.3} | {encoding:.1} | {decoding:.1} |");
    Ok(())
}

fn median_seconds(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut seconds = [0.0; ROUNDS];
    for slot in &mut seconds {
        let start = Instant::now();
        work()?;
        *slot = start.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[ROUNDS / 2])
}
