//! XXH3-128 of a long input in AVX-512, which `twox-hash` lacks. A stripe fills one register.
//!
//! The names and constants are those of the xxHash specification.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// Up to this length, XXH3 is another algorithm.
const LONGEST_SHORT_INPUT: usize = 240;
const STRIPE: usize = 64;
const STRIPES_PER_BLOCK: usize = 16;

const PRIME32_1: u64 = 0x9e37_79b1;
const PRIME32_2: u64 = 0x85eb_ca77;
const PRIME32_3: u64 = 0xc2b2_ae3d;
const PRIME64_1: u64 = 0x9e37_79b1_85eb_ca87;
const PRIME64_2: u64 = 0xc2b2_ae3d_27d4_eb4f;
const PRIME64_3: u64 = 0x1656_67b1_9e37_79f9;
const PRIME64_4: u64 = 0x85eb_ca77_c2b2_ae63;
const PRIME64_5: u64 = 0x27d4_eb2f_1656_67c5;
const PRIME_MX1: u64 = 0x1656_6791_9e37_79f9;

const SECRET: [u8; 192] = [
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
];
/// Where each step finds its 64 bytes of the secret.
const FOR_SCRAMBLING: usize = SECRET.len() - STRIPE;
const FOR_LAST_STRIPE: usize = FOR_SCRAMBLING - 7;
const FOR_LOW_HALF: usize = 11;
const FOR_HIGH_HALF: usize = FOR_SCRAMBLING - 11;

pub(super) struct Hasher {
    accumulators: [u64; 8],
    length: usize,
    written: usize,
    /// Stripes that are in the accumulators.
    stripes: usize,
    /// The start of a stripe that the next part continues.
    pending: [u8; STRIPE],
    /// The last bytes of the input. They may overlap the stripe before them.
    last: [u8; STRIPE],
}

impl Hasher {
    /// `None` if the input is short, or the processor lacks the instructions.
    pub fn new(length: usize) -> Option<Self> {
        // The first processors with AVX-512 lower their clocks for it. They have no VBMI2.
        let is_supported =
            || is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vbmi2");
        (length > LONGEST_SHORT_INPUT && is_supported()).then_some(Self {
            accumulators: [
                PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5,
                PRIME32_1,
            ],
            length,
            written: 0,
            stripes: 0,
            pending: [0; STRIPE],
            last: [0; STRIPE],
        })
    }

    pub fn write(&mut self, part: &[u8]) {
        let start = self.written;
        self.written += part.len();
        assert!(self.written <= self.length, "more bytes were hashed than announced");
        let last_start = self.length - STRIPE;
        if self.written > last_start {
            let from = start.max(last_start);
            self.last[from - last_start..self.written - last_start]
                .copy_from_slice(&part[from - start..]);
        }

        // The stripe that has the final byte is left to `finish`.
        let end = (self.length - 1) / STRIPE * STRIPE;
        let mut part = &part[..part.len().min(end.saturating_sub(start))];
        let held = start % STRIPE;
        if held > 0 {
            let (head, rest) = part.split_at(part.len().min(STRIPE - held));
            self.pending[held..held + head.len()].copy_from_slice(head);
            if held + head.len() < STRIPE {
                return;
            }
            // SAFETY: `new` has found the features.
            unsafe { self.add_stripes(&[self.pending]) };
            part = rest;
        }
        let (stripes, rest) = part.as_chunks();
        // SAFETY: as above.
        unsafe { self.add_stripes(stripes) };
        if !rest.is_empty() {
            self.pending[..rest.len()].copy_from_slice(rest);
        }
    }

    pub fn finish(mut self) -> u128 {
        assert_eq!(self.written, self.length, "fewer bytes were hashed than announced");
        // SAFETY: `new` has found the features.
        unsafe { self.add_last_stripe() };
        let length = self.length as u64;
        let low = self.merge(FOR_LOW_HALF, length.wrapping_mul(PRIME64_1));
        let high = self.merge(FOR_HIGH_HALF, !length.wrapping_mul(PRIME64_2));
        u128::from(high) << 64 | u128::from(low)
    }

    #[target_feature(enable = "avx512f")]
    fn add_stripes(&mut self, mut stripes: &[[u8; STRIPE]]) {
        let mut sums = self.sums();
        while !stripes.is_empty() {
            let first = self.stripes % STRIPES_PER_BLOCK;
            let (block, rest) = stripes.split_at(stripes.len().min(STRIPES_PER_BLOCK - first));
            // The length of a whole block is a constant, so its keys stay in registers.
            sums = match <&[_; STRIPES_PER_BLOCK]>::try_from(block) {
                Ok(whole) => accumulate(sums, whole, 0),
                Err(_) => accumulate(sums, block, 8 * first),
            };
            self.stripes += block.len();
            if self.stripes.is_multiple_of(STRIPES_PER_BLOCK) {
                sums = scramble(sums);
            }
            stripes = rest;
        }
        self.set_sums(sums);
    }

    #[target_feature(enable = "avx512f")]
    fn add_last_stripe(&mut self) {
        self.set_sums(accumulate(self.sums(), &[self.last], FOR_LAST_STRIPE));
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn sums(&self) -> __m512i {
        // SAFETY: the pointer is to 64 bytes, and needs no alignment.
        unsafe { _mm512_loadu_si512(self.accumulators.as_ptr().cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn set_sums(&mut self, sums: __m512i) {
        // SAFETY: as in `sums`.
        unsafe { _mm512_storeu_si512(self.accumulators.as_mut_ptr().cast(), sums) }
    }

    fn merge(&self, secret: usize, start: u64) -> u64 {
        let keys = SECRET[secret..].as_chunks().0;
        let keyed =
            |lane: usize| u128::from(self.accumulators[lane] ^ u64::from_le_bytes(keys[lane]));
        let mut sum = start;
        for lane in [0, 2, 4, 6] {
            let product = keyed(lane) * keyed(lane + 1);
            sum = sum.wrapping_add(product as u64 ^ (product >> 64) as u64);
        }
        let mixed = (sum ^ (sum >> 37)).wrapping_mul(PRIME_MX1);
        mixed ^ (mixed >> 32)
    }
}

/// Adds `stripes` to `sums`. The key of the first is at `secret`, and each next one 8 bytes further.
#[inline]
#[target_feature(enable = "avx512f")]
fn accumulate(mut sums: __m512i, stripes: &[[u8; STRIPE]], secret: usize) -> __m512i {
    // Each lane also gets its neighbour's input. Summing that apart halves the chain of additions.
    let mut inputs = _mm512_setzero_si512();
    for (position, stripe) in stripes.iter().enumerate() {
        let stripe = load(stripe);
        let keyed = _mm512_xor_si512(stripe, load(&SECRET[secret + 8 * position..]));
        sums = _mm512_add_epi64(sums, _mm512_mul_epu32(keyed, _mm512_srli_epi64::<32>(keyed)));
        inputs = _mm512_add_epi64(inputs, stripe);
    }
    _mm512_add_epi64(sums, _mm512_shuffle_epi32::<0b01_00_11_10>(inputs))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn scramble(sums: __m512i) -> __m512i {
    let mixed = _mm512_xor_si512(sums, _mm512_srli_epi64::<47>(sums));
    let keyed = _mm512_xor_si512(mixed, load(&SECRET[FOR_SCRAMBLING..]));
    let prime = _mm512_set1_epi64(PRIME32_1 as i64);
    let low = _mm512_mul_epu32(keyed, prime);
    let high = _mm512_mul_epu32(_mm512_srli_epi64::<32>(keyed), prime);
    _mm512_add_epi64(low, _mm512_slli_epi64::<32>(high))
}

/// The first 64 bytes.
#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8]) -> __m512i {
    // SAFETY: the pointer is to 64 bytes, and needs no alignment.
    unsafe { _mm512_loadu_si512(bytes[..STRIPE].as_ptr().cast()) }
}
