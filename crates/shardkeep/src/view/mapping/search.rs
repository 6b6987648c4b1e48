//! Searches for the texts of a template's placeholders that give a name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use shardkeep_format::limits;

/// The text of each placeholder.
pub(super) type Bindings<'a> = BTreeMap<&'a str, &'a str>;

#[derive(Clone, Debug)]
pub(super) enum Piece {
    Text(String),
    Placeholder(String),
}

impl Piece {
    pub fn placeholder(&self) -> Option<&str> {
        if let Self::Placeholder(word) = self { Some(word) } else { None }
    }
}

/// The search gave up, so the name may or may not match.
#[derive(Debug, PartialEq)]
pub(super) struct TooManySplits;

/// The pieces that are left to match, and the bytes of the name that are left for them.
#[derive(Clone)]
struct Rest {
    pieces: Range<usize>,
    bytes: Range<usize>,
}

/// All that decides whether a [`Rest`] matches: its bounds, and the texts that it must repeat.
type Subproblem<'a> = ([usize; 4], Vec<&'a str>);

pub(super) struct Search<'a, 'n> {
    pieces: &'a [Piece],
    name: &'a str,
    numbers: &'n [String],
    bindings: Bindings<'a>,
    /// Without repeated placeholders, there is at most one for each piece and byte.
    tried: BTreeSet<Subproblem<'a>>,
    /// How many of those had a text to repeat.
    tried_with_repeats: usize,
}

impl<'a, 'n> Search<'a, 'n> {
    /// In `pieces`, texts and placeholders alternate, with a text at either end. The placeholders
    /// in `numbers` take only digits, and the others any text without a slash. From left to right,
    /// each takes as little as it can.
    pub fn run(
        pieces: &'a [Piece],
        name: &'a str,
        numbers: &'n [String],
    ) -> Result<Option<Bindings<'a>>, TooManySplits> {
        let mut search = Self {
            pieces,
            name,
            numbers,
            bindings: Bindings::new(),
            tried: BTreeSet::new(),
            tried_with_repeats: 0,
        };
        let whole = Rest { pieces: 0..pieces.len(), bytes: 0..name.len() };
        Ok(search.matches(whole)?.then_some(search.bindings))
    }

    fn matches(&mut self, rest: Rest) -> Result<bool, TooManySplits> {
        let Some(rest) = self.without_known_ends(rest) else { return Ok(false) };
        let pieces = self.pieces;
        let [Piece::Placeholder(word), later @ ..] = &pieces[rest.pieces.clone()] else {
            return Ok(rest.bytes.is_empty());
        };
        let text = &self.name[rest.bytes.clone()];
        let is_number = self.numbers.contains(word);
        let is_allowed = |c: char| if is_number { c.is_ascii_digit() } else { c != '/' };
        let is_repeated = later.iter().any(|piece| piece.placeholder() == Some(word));
        for (at, last) in text.char_indices().take_while(|&(_, c)| is_allowed(c)) {
            let (taken, after) = text.split_at(at + last.len_utf8());
            let can_end_here = match later.first() {
                Some(Piece::Text(next)) => after.starts_with(next),
                _ => after.is_empty(),
            };
            if !can_end_here {
                continue;
            }
            self.bindings.insert(word, taken);
            let next = Rest {
                pieces: rest.pieces.start + 1..rest.pieces.end,
                bytes: rest.bytes.start + taken.len()..rest.bytes.end,
            };
            if self.is_first_try(&next)? {
                if self.matches(next)? {
                    return Ok(true);
                }
            } else if !is_repeated {
                // The earlier try went on to all the longer texts too.
                break;
            }
        }
        self.bindings.remove(word.as_str());
        Ok(false)
    }

    /// Takes from both ends of `rest` the pieces whose text is known. `None` if the name differs.
    fn without_known_ends(&self, Rest { mut pieces, mut bytes }: Rest) -> Option<Rest> {
        while let Some(text) = pieces.clone().next().and_then(|first| self.text_of(first)) {
            bytes.start = bytes.end - self.name[bytes.clone()].strip_prefix(text)?.len();
            pieces.start += 1;
        }
        while let Some(text) = pieces.clone().next_back().and_then(|last| self.text_of(last)) {
            bytes.end = bytes.start + self.name[bytes.clone()].strip_suffix(text)?.len();
            pieces.end -= 1;
        }
        Some(Rest { pieces, bytes })
    }

    fn text_of(&self, piece: usize) -> Option<&'a str> {
        match &self.pieces[piece] {
            Piece::Text(text) => Some(text),
            Piece::Placeholder(word) => self.bindings.get(word.as_str()).copied(),
        }
    }

    fn is_first_try(&mut self, Rest { pieces, bytes }: &Rest) -> Result<bool, TooManySplits> {
        let words = self.pieces[pieces.clone()].iter().filter_map(Piece::placeholder);
        let repeats: Vec<_> = words.filter_map(|word| self.bindings.get(word).copied()).collect();
        if !repeats.is_empty() {
            self.tried_with_repeats += 1;
            if self.tried_with_repeats > limits::MAPPING_SPLITS {
                return Err(TooManySplits);
            }
        }
        Ok(self.tried.insert(([pieces.start, pieces.end, bytes.start, bytes.end], repeats)))
    }
}
