//! Every kernel against the portable one, and damage against the decoder.

use shardkeep_array::DType;

use super::*;

const PARTS: [usize; 3] = [WindowReader::PART_MULTIPLE, 640, usize::MAX];

/// Words whose symbols lie in a window, but for about one in `escape_every`.
fn tile(window: Window, words: usize, escape_every: u64) -> Vec<u8> {
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let word = |_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        let [a, b, low, mut symbol, ..] = state.to_le_bytes();
        if !(state >> 32).is_multiple_of(escape_every) {
            symbol = window.first.wrapping_add(symbol % window.escape());
        }
        let [c, d] = u16::from_le_bytes([low, symbol]).rotate_right(1).to_le_bytes();
        [a, b, c, d][4 - window.width..].to_vec()
    };
    (0..words).flat_map(word).collect()
}

fn encode(kernel: Kernel, window: Window, tile: &[u8], part: usize) -> Option<Vec<u8>> {
    let mut stored = vec![0xaa; tile.len()];
    let mut writer = WindowWriter { kernel, ..WindowWriter::new(window, tile.len(), &mut stored)? };
    tile.chunks(part).try_for_each(|part| writer.write(part))?;
    let length = writer.finish()?;
    Some(stored[..length].to_vec())
}

fn decode(kernel: Kernel, stored: &[u8], size: usize, part: usize) -> Option<Vec<u8>> {
    let mut tile = vec![0xaa; size];
    let mut reader = WindowReader { kernel, ..WindowReader::new(stored, size).ok()? };
    tile.chunks_mut(part).try_for_each(|part| reader.read(part)).ok()?;
    reader.finish().ok().map(|()| tile)
}

#[test]
fn all_kernels_give_the_same_bytes_and_read_them_back() {
    let mut shortened = 0;
    for (width, bits) in [2, 4].into_iter().flat_map(|width| (1..8).map(move |b| (width, b))) {
        for (first, words, escape_every) in
            [(0, 4096, u64::MAX), (120, 3001, 30), (250, 2079, 2), (9, 2048, 1), (9, 31, 9)]
        {
            let window = Window { width, bits, first };
            let tile = tile(window, words, escape_every);
            let expected = encode(Kernel::Portable, window, &tile, usize::MAX);
            for kernel in Kernel::supported() {
                for part in PARTS {
                    assert_eq!(
                        encode(kernel, window, &tile, part),
                        expected,
                        "{kernel:?} {window:?}"
                    );
                }
            }
            let Some(stored) = expected else { continue };
            assert!(stored.len() < tile.len());
            shortened += 1;
            for kernel in Kernel::supported() {
                for part in PARTS {
                    assert_eq!(decode(kernel, &stored, tile.len(), part).as_ref(), Some(&tile));
                }
            }
        }
    }
    assert!(shortened >= 2 * 14 + 6, "{shortened}");
}

#[test]
fn no_flipped_bit_and_no_other_length_decodes_to_the_tile() {
    for width in [2, 4] {
        let window = Window { width, bits: 3, first: 118 };
        let tile = tile(window, 170, 20);
        let stored = encode(Kernel::Portable, window, &tile, usize::MAX).unwrap();
        for kernel in Kernel::supported() {
            let decode = |stored: &[u8]| decode(kernel, stored, tile.len(), usize::MAX);
            for bit in 0..8 * stored.len() {
                let mut damaged = stored.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(decode(&damaged).as_ref(), Some(&tile));
            }
            assert!((0..stored.len()).all(|length| decode(&stored[..length]).is_none()));
            assert_eq!(decode(&[&stored[..], &[0]].concat()), None);
        }
    }
}

#[test]
fn a_sample_finds_the_window_of_floats_that_have_one() {
    for (dtype, bits) in [(DType::BFloat16, 3), (DType::Float16, 6), (DType::Float32, 4)] {
        let window = Window { width: dtype.size(), bits, first: 100 };
        let narrow = tile(window, 50_000, 200);
        let sample = Sample::of(&narrow, dtype);
        assert_eq!((sample.window, sample.has_round_numbers), (Some(window), false));
        assert_eq!(Sample::of(&narrow, DType::Int16).window, None);
        assert_eq!(Sample::of(&tile(window, 50_000, 1), dtype).window, None);
    }
}
