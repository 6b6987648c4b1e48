//! The fuzz targets on seeded mutations of sound inputs. `fuzz/` runs them guided by coverage.
#![allow(clippy::unwrap_used, clippy::panic)]

#[path = "../../../fuzz/src/lib.rs"]
mod fuzz;

use std::panic::catch_unwind;
use std::path::Path;

use fuzz::parsers::PARSERS;
use shardkeep::engine::format::Hash;

const NUMBERS: [i128; 12] =
    [0, 1, 2, 3, -1, 65, 4097, 1 << 24, 1 << 32, 1 << 40, (1 << 63) - 1, (1 << 64) - 1];

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 += 1;
        Hash::of(&self.0.to_le_bytes()).0 as usize % end
    }

    fn mutate(&mut self, input: &mut Vec<u8>, from: usize) {
        if input.len() <= from {
            return;
        }
        let at = from + self.below(input.len() - from);
        let end = input.len().min(at + 1 + self.below(16));
        let number = NUMBERS[self.below(NUMBERS.len())];
        match self.below(8) {
            0 => input[at] ^= 1 << self.below(8),
            1 => input[at] = self.below(256) as u8,
            2 => drop(input.drain(at..end)),
            3 => drop(input.splice(at..at, input[at..end].to_vec())),
            4 => input[at..end].copy_from_slice(&number.to_le_bytes()[..end - at]),
            // The next number in text gets another value, which keeps JSON well formed.
            _ => {
                let is_start =
                    |&i: &usize| b"[,: ".contains(&input[i - 1]) && input[i].is_ascii_digit();
                let Some(start) = (at.max(1)..input.len()).find(is_start) else { return };
                let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                input.splice(start..start + digits, number.to_string().into_bytes());
            }
        }
    }
}

/// Runs `rounds` mutants, whose first `kept` bytes are as in their seeds. Some must be accepted and
/// some refused, or the mutations miss the parser.
fn survive(name: &str, run: fn(&[u8]) -> bool, seeds: &[&Vec<u8>], kept: usize, rounds: usize) {
    assert!(!seeds.is_empty() && seeds.iter().all(|seed| run(seed)), "{name} refuses its seeds");
    let (mut random, mut accepted) = (Random(0), 0);
    for round in 0..rounds {
        let seed = seeds[round % seeds.len()];
        let mut input = seed.clone();
        (0..=random.below(3)).for_each(|_| random.mutate(&mut input, kept));
        let result = catch_unwind(|| run(&input));
        let is_accepted =
            result.unwrap_or_else(|_| panic!("{name}: b\"{}\"", input.escape_ascii()));
        if is_accepted && input != *seed {
            accepted += 1;
        }
    }
    assert!((1..rounds).contains(&accepted), "{name} accepted {accepted} of {rounds}");
}

fn folders() -> Vec<Vec<u8>> {
    fuzz::seeds::folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/golden"))
}

#[test]
fn no_mutation_breaks_a_parser() {
    let all = fuzz::seeds::parsers(&folders());
    for (which, (name, _)) in PARSERS.iter().enumerate() {
        let seeds: Vec<_> = all.iter().filter(|seed| usize::from(seed[0]) == which).collect();
        survive(name, fuzz::parsers::run, &seeds, 1, 1500);
    }
}

#[test]
fn no_mutation_breaks_the_reading_of_a_folder() {
    for (number, seed) in folders().iter().enumerate() {
        survive(&format!("folder {number}"), fuzz::folder::run, &[seed], 0, 80);
    }
}
